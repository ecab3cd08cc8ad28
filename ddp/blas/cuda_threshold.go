package blas

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
	"time"

	"gonum.org/v1/gonum/blas"
)

// A threshold is what a product costs on the GPU, counted in the multiplications that the CPU does in that time.
// The GPU's own arithmetic is small beside its copies, and left out.
type threshold struct {
	fixed      float64
	perElement float64 // of the operands and the result
}

func (t threshold) passes(m, n, k int) bool {
	return float64(m)*float64(n)*float64(k) >= t.fixed+t.perElement*elements(m, n, k)
}

func elements(m, n, k int) float64 {
	return float64(m)*float64(k) + float64(k)*float64(n) + float64(m)*float64(n)
}

func (t threshold) String() string {
	if t.perElement == 0 {
		return fmt.Sprintf("from %.0f multiplications", t.fixed)
	}
	side := 1 + sort.Search(1<<20, func(i int) bool { return t.passes(i+1, i+1, i+1) })
	return fmt.Sprintf("from about %d×%[1]d×%[1]d, as measured", side)
}

// calibrate checks one product on the GPU against the CPU and, unless minSize is set, times both.
func calibrate[T float32 | float64](g *multiplier, cpu gemmFunc[T], minSize int) (threshold, error) {
	onGPU := func(p product[T]) error {
		operands, size := p.layOut()
		if err := g.reserve(size); err != nil {
			return err
		}
		return multiply(g, p, operands)
	}
	onCPU := func(p product[T]) error {
		cpu(p.tA, p.tB, p.m, p.n, p.k, p.alpha, p.a, p.lda, p.b, p.ldb, p.beta, p.c, p.ldc)
		return nil
	}
	small, reference := sample[T](13, 11, 7), sample[T](13, 11, 7)
	if err := errors.Join(onGPU(small), onCPU(reference)); err != nil {
		return threshold{}, err
	}
	if !slices.Equal(small.c, reference.c) {
		return threshold{}, errors.New("it got a trial product wrong")
	}
	if minSize > 0 {
		return threshold{fixed: float64(minSize)}, nil
	}

	wide, square := sample[T](8, 1024, 1024), sample[T](256, 256, 256)
	latency, smallErr := quickest(onGPU, small)
	copying, wideErr := quickest(onGPU, wide)
	arithmetic, _ := quickest(onCPU, square)
	rate := float64(square.m*square.n*square.k) / arithmetic
	perElement := max(copying-latency, copying/2) / elements(wide.m, wide.n, wide.k) // noise must not make copies free
	return threshold{fixed: latency * rate, perElement: perElement * rate}, errors.Join(smallErr, wideErr)
}

// sample returns a product of small integers, which is exact in any order.
func sample[T float32 | float64](m, n, k int) product[T] {
	fill := func(size int) []T {
		values := make([]T, size)
		for i := range values {
			values[i] = T(i%5 - 2)
		}
		return values
	}
	return product[T]{blas.NoTrans, blas.NoTrans, m, n, k, 1, fill(m * k), k, fill(k * n), n, 0, make([]T, m*n), n}
}

// quickest returns the fewest seconds of several runs, the first of which pays for loading kernels and for memory.
func quickest[T float32 | float64](run func(product[T]) error, p product[T]) (seconds float64, _ error) {
	seconds = math.Inf(1)
	for range 4 {
		start := time.Now()
		if err := run(p); err != nil {
			return 0, err
		}
		seconds = min(seconds, time.Since(start).Seconds())
	}
	return seconds, nil
}
