package kernel

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func bothPrecisions(t *testing.T, single, double func(*testing.T)) {
	t.Run("float32", single)
	t.Run("float64", double)
}

func TestScaleAndAdd(t *testing.T) {
	bothPrecisions(t, testScaleAndAdd[float32], testScaleAndAdd[float64])
}

func testScaleAndAdd[T float](t *testing.T) {
	s := []T{1, -2}
	Scale(s, s, 3)
	Add(s, []T{0.5, 1})
	assert.Equal(t, []T{3.5, -5}, s)

	rng := seeded()
	for _, n := range lengths {
		src, want := guarded(t, rng, awkward[T](rng, n)), awkward[T](rng, n)
		got := guarded(t, rng, want)
		portableAdd(want, src)
		Add(got, src)
		sameBits(t, want, got, "add")
		portableScale(want, src, 1.0/3)
		Scale(got, src, 1.0/3)
		sameBits(t, want, got, "scale")
		Scale(src, src, 1.0/3)
		sameBits(t, want, src, "scale in place")
	}
}

func TestAllFinite(t *testing.T) { bothPrecisions(t, testAllFinite[float32], testAllFinite[float64]) }

func testAllFinite[T float](t *testing.T) {
	for _, n := range lengths {
		whole := slices.Repeat([]T{T(math.NaN())}, n+2)
		s := whole[1 : n+1]
		for i := range s {
			s[i] = []T{-math.MaxFloat32, 0, math.SmallestNonzeroFloat32}[i%3]
		}
		require.True(t, AllFinite(s), "length %d", n)
		for i := 0; i < n; i += 1 + n/200 {
			s[i] = T([]float64{math.NaN(), math.Inf(1), math.Inf(-1)}[(i+n)%3])
			require.False(t, AllFinite(s), "element %d of %d", i, n)
			s[i] = 1
		}
	}
}

func TestSumSquares(t *testing.T) {
	bothPrecisions(t, testSumSquares[float32], testSumSquares[float64])
}

func testSumSquares[T float](t *testing.T) {
	assert.Equal(t, 25*0x1p200, SumSquares([]T{3 * 0x1p100, -4 * 0x1p100}))
	rng := seeded()
	for _, n := range lengths {
		s := guarded(t, rng, make([]T, n))
		for i := range s {
			s[i] = T(rng.NormFloat64())
		}
		require.Equal(t, finishSquares(new([squareLanes]float64), s), SumSquares(s), "length %d", n)
	}
}
