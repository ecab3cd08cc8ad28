package kernel

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Package solver checks the formulas against PyTorch.
func TestUpdatesMatchPortableCode(t *testing.T) {
	bothPrecisions(t, testUpdates[float32], testUpdates[float64])
}

func testUpdates[T float](t *testing.T) {
	compare := func(step, portable func(a [4][]T)) {
		rng := seeded()
		for _, n := range lengths {
			var want, got [4][]T
			for i := range want {
				want[i] = awkward[T](rng, n)
				got[i] = guarded(t, rng, want[i])
			}
			// The second step has the zero gradient that the first one left.
			for range 2 {
				portable(want)
				step(got)
				for i := range want {
					sameBits(t, want[i], got[i], "array", i)
				}
				sameBits(t, make([]T, n), got[1], "gradient")
			}
		}
	}
	for _, decay := range []T{0, 0.03} {
		for _, nesterov := range []bool{false, true} {
			c := SGD[T]{GradScale: 0.7, WeightDecay: decay, Momentum: 0.9, LearnRate: 0.1, Nesterov: nesterov}
			compare(func(a [4][]T) { c.Step(a[0], a[1], a[2]) }, func(a [4][]T) { c.portable(a[0], a[1], a[2], 0) })
			compare(func(a [4][]T) { c.Step(a[0], a[1], nil) }, func(a [4][]T) { c.portable(a[0], a[1], nil, 0) })
		}
		c := someAdam[T]()
		c.WeightDecay = decay
		compare(func(a [4][]T) { c.Step(a[0], a[1], a[2], a[3]) }, func(a [4][]T) { c.portable(a[0], a[1], a[2], a[3], 0) })
	}
}

func someAdam[T float]() Adam[T] {
	return Adam[T]{
		GradScale: 0.7, WeightScale: 0.999, MeanRate: 0.1, Beta2: 0.8, SquareRate: 0.2,
		RootScale: 1.3, Epsilon: 1e-8, StepSize: 0.01,
	}
}

func TestAveragesNeverBecomeDenormal(t *testing.T) {
	const n = 17
	weights, grad, mean, square := make([]float32, n), make([]float32, n), make([]float32, n), make([]float32, n)
	velocity := make([]float32, n)
	for i := range n {
		mean[i], square[i], velocity[i] = -1, 1, 1
	}
	adam, sgd := someAdam[float32](), SGD[float32]{Momentum: 0.9}
	for range 1000 {
		adam.Step(weights, grad, mean, square)
		sgd.Step(weights, grad, velocity)
		for _, x := range []float32{mean[0], square[0], velocity[0], mean[n-1], square[n-1], velocity[n-1]} {
			if x != 0 && math.Abs(float64(x)) < 0x1p-126 {
				t.Fatalf("%g is denormal", x)
			}
		}
	}
	for _, s := range [][]float32{mean, square, velocity} {
		assert.Equal(t, make([]float32, n), s)
	}
}
