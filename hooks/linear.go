package hooks

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep-go/lockstep/internal/kernel"
	"github.com/lockstep-go/lockstep/pg"
)

// All ranks must get the same bits from this file, whatever their processors and the alignment of their memory.
// That rules out BLAS, and fused multiply-adds.

// product rounds a*b, which keeps the compiler from fusing it with an addition.
func product[T float](a, b T) T { return T(a * b) } //nolint:unconvert // the conversion is what rounds

// combination collects the terms of a weighted sum of vectors.
type combination[T float] struct {
	terms   [][]byte
	factors []float64
	result  [1][]byte
}

func (c *combination[T]) add(v []T, factor float64) {
	c.terms, c.factors = append(c.terms, pg.Of(v).Bytes()), append(c.factors, factor)
}

// into writes the sum to dst, which may be one of the terms, and starts the next.
func (c *combination[T]) into(dst []T) {
	out := pg.Of(dst)
	c.result[0] = out.Bytes()
	kernel.Reduce(kernel.Type(out.DType()), kernel.PreMulSum, c.result[:], c.terms, c.factors)
	c.terms, c.factors = c.terms[:0], c.factors[:0]
}

func dot[T float](a, b []T) T {
	var s0, s1, s2, s3 T
	b = b[:len(a)]
	i := 0
	for ; i < len(a)-7; i += 8 {
		s0 += product(a[i], b[i]) + product(a[i+4], b[i+4])
		s1 += product(a[i+1], b[i+1]) + product(a[i+5], b[i+5])
		s2 += product(a[i+2], b[i+2]) + product(a[i+6], b[i+6])
		s3 += product(a[i+3], b[i+3]) + product(a[i+7], b[i+7])
	}
	for ; i < len(a); i++ {
		s0 += product(a[i], b[i])
	}
	return (s0 + s1) + (s2 + s3)
}

// orthonormalize works on columns of the given length, of which there are fewer than that. A column that is zero, not
// finite or in the span of the earlier ones is drawn anew: left at zero, it would stay so through every later iteration.
func orthonormalize[T float](columns []T, length int, random *rand.Rand) {
	for from := 0; from < len(columns); from += length {
		column := columns[from:][:length]
		for !orthonormalizeAgainst(column, columns[:from]) {
			for i := range column {
				column[i] = T(int32(random.Uint32()))
			}
		}
	}
}

// orthonormalizeAgainst reports whether column had a direction that the orthonormal basis lacks.
func orthonormalizeAgainst[T float](column, basis []T) bool {
	const leastNew = 1e-5 // of a unit vector; less is rounding error
	if normalize(column) == 0 {
		return false
	}
	for range 2 { // the second round removes what rounding left in the first
		for earlier := range slices.Chunk(basis, len(column)) {
			along := dot(column, earlier)
			for i, x := range earlier {
				column[i] -= product(along, x)
			}
		}
	}
	return normalize(column) > leastNew
}

// normalize scales v to length 1 and returns its old length, or 0 if it cannot.
func normalize[T float](v []T) float64 {
	var squares float64
	for _, x := range v {
		squares += product(float64(x), float64(x))
	}
	if squares == 0 || math.IsNaN(squares) || math.IsInf(squares, 0) {
		return 0
	}
	length := math.Sqrt(squares)
	for i, x := range v {
		v[i] = T(float64(x) / length)
	}
	return length
}
