package blas

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"gonum.org/v1/gonum/blas"

	"github.com/lockstep-go/lockstep/internal/dl"
)

// CBLAS's enumerations.
const (
	cblasRowMajor = 101
	cblasNoTrans  = 111
	cblasTrans    = 112
)

// cblas is a library's products in one precision. Its methods check what C would not, and return false, having done
// nothing, for arguments that are empty, invalid or beyond 32 bits.
//
// Integers are passed as 64 bits. In these signatures each has a register or an 8-byte stack slot to itself, of which
// a library with 32-bit integers reads the lower half. So LP64 and ILP64 builds, which export the same names, both work.
type cblas[T float32 | float64] struct {
	cGemm func(order, tA, tB, m, n, k int, alpha T, a *T, lda int, b *T, ldb int, beta T, c *T, ldc int)
	cGemv func(order, tA, m, n int, alpha T, a *T, lda int, x *T, incX int, beta T, y *T, incY int)
	cGer  func(order, m, n int, alpha T, x *T, incX int, y *T, incY int, a *T, lda int)
}

func (l *cblas[T]) bind(library *dl.Library, prefix string) error {
	return cmp.Or(
		library.Bind(&l.cGemm, prefix+"gemm"),
		library.Bind(&l.cGemv, prefix+"gemv"),
		library.Bind(&l.cGer, prefix+"ger"),
	)
}

func (l *cblas[T]) gemm(tA, tB blas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int) bool {
	if !holdsProduct(tA, tB, m, n, k, a, lda, b, ldb, c, ldc) {
		return false
	}
	l.cGemm(cblasRowMajor, cblasTranspose(tA), cblasTranspose(tB), m, n, k, alpha, &a[0], lda, &b[0], ldb, beta, &c[0], ldc)
	return true
}

func (l *cblas[T]) gemv(tA blas.Transpose, m, n int, alpha T, a []T, lda int, x []T, incX int, beta T, y []T, incY int) bool {
	lenX, lenY := n, m
	if tA != blas.NoTrans {
		lenX, lenY = m, n
	}
	if !holdsMatrix(a, tA, lenY, lenX, lda) || !holdsVector(x, lenX, incX) || !holdsVector(y, lenY, incY) {
		return false
	}
	l.cGemv(cblasRowMajor, cblasTranspose(tA), m, n, alpha, &a[0], lda, &x[0], incX, beta, &y[0], incY)
	return true
}

func (l *cblas[T]) ger(m, n int, alpha T, x []T, incX int, y []T, incY int, a []T, lda int) bool {
	if !holdsMatrix(a, blas.NoTrans, m, n, lda) || !holdsVector(x, m, incX) || !holdsVector(y, n, incY) {
		return false
	}
	l.cGer(cblasRowMajor, m, n, alpha, &x[0], incX, &y[0], incY, &a[0], lda)
	return true
}

func cblasTranspose(t blas.Transpose) int {
	if t == blas.NoTrans {
		return cblasNoTrans
	}
	return cblasTrans
}

func holdsProduct[T float32 | float64](tA, tB blas.Transpose, m, n, k int, a []T, lda int, b []T, ldb int, c []T, ldc int) bool {
	return holdsMatrix(a, tA, m, k, lda) && holdsMatrix(b, tB, k, n, ldb) && holdsMatrix(c, blas.NoTrans, m, n, ldc)
}

// holdsMatrix reports whether data holds a matrix that is rows by columns after t, and whose indices fit 32 bits.
func holdsMatrix[T float32 | float64](data []T, t blas.Transpose, rows, columns, stride int) bool {
	switch t {
	case blas.NoTrans:
	case blas.Trans, blas.ConjTrans:
		rows, columns = columns, rows
	default:
		return false
	}
	length := min(len(data), math.MaxInt32)
	return rows > 0 && columns > 0 && columns <= min(stride, length) && stride <= math.MaxInt32 &&
		rows-1 <= (length-columns)/stride
}

func holdsVector[T float32 | float64](data []T, n, increment int) bool {
	return holdsMatrix(data, blas.NoTrans, n, 1, max(increment, -increment))
}

type gemmFunc[T float32 | float64] func(tA, tB blas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int)

// check compares products of small integers, which are exact in any order, with a reference. Some OpenBLAS releases
// choose kernels that compute wrong results on processors newer than themselves.
func (l *cblas[T]) check(reference gemmFunc[T]) error {
	// Large enough to get past the paths for small matrices, and no multiple of a vector.
	const m, n, k, stride = 67, 131, 133, 135
	a, b := make([]T, stride*stride), make([]T, stride*stride)
	for i := range a {
		a[i], b[i] = T(i%13-6), T(i%7-3)
	}
	for _, t := range [][2]blas.Transpose{{blas.NoTrans, blas.NoTrans}, {blas.Trans, blas.NoTrans}, {blas.NoTrans, blas.Trans}} {
		got, want := slices.Clone(a), slices.Clone(a)
		l.gemm(t[0], t[1], m, n, k, 2, a, stride, b, stride, 3, got, stride)
		reference(t[0], t[1], m, n, k, 2, a, stride, b, stride, 3, want, stride)
		if !slices.Equal(got, want) {
			return fmt.Errorf("it got a trial product in %T wrong: upgrade it, or for OpenBLAS try OPENBLAS_CORETYPE=Haswell", a[0])
		}
	}
	return nil
}
