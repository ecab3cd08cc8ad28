package cuda

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/lockstep-go/lockstep/internal/dl"
)

type gemmFunc[T float32 | float64] func(handle uintptr, transposeA, transposeB, m, n, k int32,
	alpha *T, a uintptr, lda int32, b uintptr, ldb int32, beta *T, c uintptr, ldc int32) status

type blasAPI struct {
	Create       func(handle *uintptr) status        `c:"cublasCreate_v2"`
	Destroy      func(handle uintptr) status         `c:"cublasDestroy_v2"`
	SetStream    func(handle, stream uintptr) status `c:"cublasSetStream_v2"`
	StatusString func(code status) string            `c:"cublasGetStatusString"`
	Sgemm        gemmFunc[float32]                   `c:"cublasSgemm_v2"`
	Dgemm        gemmFunc[float64]                   `c:"cublasDgemm_v2"`
}

type status int32

const (
	statusSuccess status = 0

	asIs       = 0
	transposed = 1
)

// BLAS multiplies matrices in device memory, in full precision, on a stream of its own. One goroutine at a time
// may use it, inside Run.
type BLAS struct {
	Stream *Stream
	api    blasAPI
	handle uintptr
}

// OpenBLAS loads cuBLAS, from path unless that is empty. It needs no Run.
func (d *Device) OpenBLAS(path string) (*BLAS, error) {
	b := new(BLAS)
	_, err := dl.Open(dl.Search{
		What: "cuBLAS", Path: path, Env: "LOCKSTEP_CUBLAS_LIBRARY", Names: []string{"libcublas.so.13", "libcublas.so.12", "libcublas.so.11"},
		Check: func(library *dl.Library) error {
			if err := Bind(library, &b.api); err != nil {
				return err
			}
			// A version that is too new for the driver fails only here, and an older one may still do.
			return d.Run(func() error { return b.check("starting cuBLAS", b.api.Create(&b.handle)) })
		},
	})
	if err != nil {
		return nil, err
	}
	err = d.Run(func() (err error) {
		if b.Stream, err = d.NewStream(false); err == nil {
			err = b.check("giving cuBLAS its stream", b.api.SetStream(b.handle, b.Stream.Handle))
		}
		if err != nil {
			return errors.Join(err, b.Close())
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return b, nil
}

func (b *BLAS) check(doing string, code status) error {
	if code == statusSuccess {
		return nil
	}
	return fmt.Errorf("%s: %s (cuBLAS status %d)", doing, b.api.StatusString(code), code)
}

// A Matrix is a row-major operand in device memory.
type Matrix struct {
	Address    uintptr
	Stride     int32 // in elements
	Transposed bool
}

func (m Matrix) operation() int32 {
	if m.Transposed {
		return transposed
	}
	return asIs
}

// Gemm queues c = alpha·x·y + beta·c, where c is m by n and the sum has k terms. With beta 0, c is not read.
func Gemm[T float32 | float64](b *BLAS, m, n, k int32, alpha T, x, y Matrix, beta T, c Matrix) error {
	// cuBLAS is column-major, so it sees each matrix transposed, and computes cᵀ = yᵀ·xᵀ.
	if unsafe.Sizeof(alpha) == 4 {
		alpha, beta := float32(alpha), float32(beta)
		return b.check("multiplying matrices", b.api.Sgemm(b.handle, y.operation(), x.operation(), n, m, k,
			&alpha, y.Address, y.Stride, x.Address, x.Stride, &beta, c.Address, c.Stride))
	}
	alpha64, beta64 := float64(alpha), float64(beta)
	return b.check("multiplying matrices", b.api.Dgemm(b.handle, y.operation(), x.operation(), n, m, k,
		&alpha64, y.Address, y.Stride, x.Address, x.Stride, &beta64, c.Address, c.Stride))
}

// Close releases cuBLAS's handle and the stream.
func (b *BLAS) Close() error {
	err := b.check("closing cuBLAS", b.api.Destroy(b.handle))
	if b.Stream != nil {
		err = errors.Join(err, b.Stream.Close())
	}
	return err
}
