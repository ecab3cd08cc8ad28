package blas

import (
	"cmp"
	"errors"
	"math"
	"sync"
	"unsafe"

	"go.uber.org/zap"
	"gonum.org/v1/gonum/blas"

	"github.com/lockstep-go/lockstep/internal/cuda"
)

// A product holds the arguments of gemm.
type product[T float32 | float64] struct {
	tA, tB  blas.Transpose
	m, n, k int
	alpha   T
	a       []T
	lda     int
	b       []T
	ldb     int
	beta    T
	c       []T
	ldc     int
}

// A multiplier does one product at a time on a GPU.
type multiplier struct {
	device *cuda.Device
	log    *zap.Logger

	mu     sync.Mutex
	cublas *cuda.BLAS // nil once retired
	// The workspace is the same size on the host and on the GPU, and only grows.
	pinned   []byte
	address  uintptr
	tooLarge int // the smallest workspace that could not be had
}

func openMultiplier(c CUDAConfig) (*multiplier, error) {
	driver, err := cuda.Open()
	if err != nil {
		return nil, err
	}
	g := &multiplier{log: cmp.Or(c.Logger, zap.NewNop()), tooLarge: math.MaxInt}
	if g.device, err = driver.Device(c.LocalRank); err != nil {
		return nil, err
	}
	if g.cublas, err = g.device.OpenBLAS(c.Library); err != nil {
		return nil, err
	}
	return g, nil
}

// offload reports whether the GPU did p. If not, p.c is as it was. Invalid arguments, and those that leave
// nothing to multiply, are for the CPU's BLAS.
func offload[T float32 | float64](g *multiplier, p product[T]) bool {
	if p.alpha == 0 || !holdsProduct(p.tA, p.tB, p.m, p.n, p.k, p.a, p.lda, p.b, p.ldb, p.c, p.ldc) {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	operands, size := p.layOut()
	if g.cublas == nil || size >= g.tooLarge {
		return false
	}
	if err := g.reserve(size); err != nil {
		g.tooLarge = size
		g.log.Warn("matrix products of this size stay on the CPU", zap.Int("bytes", size), zap.Error(err))
		return false
	}
	if err := multiply(g, p, operands); err != nil {
		g.retire(err)
		return false
	}
	return true
}

// retire gives the GPU up for good, since most of CUDA's errors outlast the call that met them.
func (g *multiplier) retire(cause error) {
	if err := errors.Join(cause, g.close()); err != nil {
		g.log.Warn("matrix products are back on the CPU", zap.Error(err))
	}
}

func (g *multiplier) close() error {
	if g.cublas == nil {
		return nil
	}
	err := g.device.Run(g.cublas.Close)
	g.cublas = nil
	return errors.Join(err, g.freeWorkspace())
}

func (g *multiplier) reserve(size int) error {
	if size <= len(g.pinned) {
		return nil
	}
	size += size / 4 // freeing waits for the whole GPU, so do it seldom
	err := g.freeWorkspace()
	if err == nil {
		g.address, err = g.device.Alloc(size)
	}
	if err == nil {
		g.pinned, err = g.device.AllocPinned(size)
	}
	return err
}

func (g *multiplier) freeWorkspace() (err error) {
	if g.address != 0 {
		err = g.device.Free(g.address)
	}
	if g.pinned != nil {
		err = errors.Join(err, g.device.FreePinned(g.pinned))
	}
	g.address, g.pinned = 0, nil
	return err
}

// An operand is a matrix as it is stored, and its place in the workspace, where its rows have no gaps.
type operand[T float32 | float64] struct {
	data                  []T
	rows, columns, stride int
	transposed            bool
	offset                int
}

func (p product[T]) layOut() (operands [3]operand[T], size int) {
	const alignment = 256 // what cuBLAS's fastest kernels ask for
	operands = [...]operand[T]{
		{data: p.a, rows: p.m, columns: p.k, stride: p.lda, transposed: p.tA != blas.NoTrans},
		{data: p.b, rows: p.k, columns: p.n, stride: p.ldb, transposed: p.tB != blas.NoTrans},
		{data: p.c, rows: p.m, columns: p.n, stride: p.ldc},
	}
	for i := range operands {
		o := &operands[i]
		if o.transposed {
			o.rows, o.columns = o.columns, o.rows
		}
		o.offset = size
		size += (o.size() + alignment - 1) / alignment * alignment
	}
	return operands, size
}

func (o operand[T]) size() int { return o.rows * o.columns * int(unsafe.Sizeof(T(0))) }

// eachRow pairs each row with its place in the pinned workspace.
func (o operand[T]) eachRow(pinned []byte, visit func(row, packed []T)) {
	packed := unsafe.Slice((*T)(unsafe.Pointer(&pinned[o.offset])), o.rows*o.columns)
	for row := range o.rows {
		visit(o.data[row*o.stride:][:o.columns], packed[row*o.columns:][:o.columns])
	}
}

// multiply packs each operand while the one before travels, and writes the result only when all has gone well.
func multiply[T float32 | float64](g *multiplier, p product[T], operands [3]operand[T]) error {
	stream, result := g.cublas.Stream, operands[2]
	err := g.device.Run(func() error {
		var placed [3]cuda.Matrix
		for i, o := range operands {
			placed[i] = cuda.Matrix{Address: g.address + uintptr(o.offset), Stride: int32(o.columns), Transposed: o.transposed}
			if o.offset == result.offset && p.beta == 0 {
				continue
			}
			o.eachRow(g.pinned, func(row, packed []T) { copy(packed, row) })
			if err := stream.Upload(placed[i].Address, g.pinned[o.offset:][:o.size()]); err != nil {
				return err
			}
		}
		if err := cuda.Gemm(g.cublas, int32(p.m), int32(p.n), int32(p.k), p.alpha, placed[0], placed[1], p.beta, placed[2]); err != nil {
			return err
		}
		if err := stream.Download(g.pinned[result.offset:][:result.size()], placed[2].Address); err != nil {
			return err
		}
		return stream.Wait()
	})
	if err == nil {
		result.eachRow(g.pinned, func(row, packed []T) { copy(row, packed) })
	}
	return err
}
