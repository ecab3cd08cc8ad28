package kernel

import (
	"fmt"
	"slices"
	"testing"
)

var benchmarkTypes = []struct {
	name string
	Type
}{{"float32", Float32}, {"float64", Float64}, {"fp16", Float16}, {"bf16", BFloat16}, {"int32", Int32}}

// touched returns zeros in pages of their own: untouched memory would all read as the kernel's one page of zeros.
func touched[T float | integer](n int) []T { return slices.Repeat([]T{0}, n) }

// benchmarkReduce reduces in place, as an allreduce over shared memory does, and counts the bytes of all the buffers.
func benchmarkReduce(b *testing.B, t Type, op Op, count, size int) {
	buffers, factors := make([][]byte, count), slices.Repeat([]float64{0.5}, count)
	for i := range buffers {
		buffers[i] = touched[byte](size)
	}
	b.SetBytes(int64(count * size))
	for b.Loop() {
		Reduce(t, op, buffers, buffers, factors)
	}
}

func BenchmarkReduce(b *testing.B) {
	for _, t := range benchmarkTypes {
		for _, size := range []int{8, 32 << 10, 64 << 20} {
			for _, op := range []Op{Sum, Avg, PreMulSum} {
				name := map[Op]string{Sum: "sum", Avg: "avg", PreMulSum: "premulsum"}[op]
				b.Run(fmt.Sprintf("%s/%s/%dB", t.name, name, size), func(b *testing.B) { benchmarkReduce(b, t.Type, op, 2, size) })
			}
		}
	}
}

func BenchmarkReduceManyBuffers(b *testing.B) {
	for _, count := range []int{2, 3, 4, 8, 16, 64} {
		b.Run(fmt.Sprint(count), func(b *testing.B) { benchmarkReduce(b, Float32, Avg, count, 128<<20/count&^4095) })
	}
}

// BenchmarkFloat32 counts the bytes of one float32 array, which is as large as a small model.
func BenchmarkFloat32(b *testing.B) {
	const n = 2 << 20
	w, g, m, v, h := touched[float32](n), touched[float32](n), touched[float32](n), touched[float32](n), touched[uint16](n)
	adam, sgd := someAdam[float32](), SGD[float32]{GradScale: 1, Momentum: 0.9, LearnRate: 0.1}
	for _, k := range []struct {
		name             string
		chosen, portable func()
	}{
		{"Scale", func() { Scale(w, g, 2) }, func() { portableScale(w, g, 2) }},
		{"Add", func() { Add(w, g) }, func() { portableAdd(w, g) }},
		{"AllFinite", func() { AllFinite(w) }, func() { portableFinite(w) }},
		{"SumSquares", func() { SumSquares(w) }, func() { finishSquares(new([squareLanes]float64), w) }},
		{"ToFloat16", func() { ToFloat16(h, w, 2) }, func() { portableToFloat16(h, w, 2) }},
		{"ToBFloat16", func() { ToBFloat16(h, w, 2) }, func() { portableToBFloat16(h, w, 2) }},
		{"FromFloat16", func() { FromFloat16(w, h, 2) }, func() { portableFromFloat16(w, h, 2) }},
		{"FromBFloat16", func() { FromBFloat16(w, h, 2) }, func() { portableFromBFloat16(w, h, 2) }},
		{"SGD", func() { sgd.Step(w, g, m) }, func() { sgd.portable(w, g, m, 0) }},
		{"Adam", func() { adam.Step(w, g, m, v) }, func() { adam.portable(w, g, m, v, 0) }},
	} {
		for i, run := range []func(){k.chosen, k.portable} {
			b.Run(k.name+[]string{"/chosen", "/portable"}[i], func(b *testing.B) {
				b.SetBytes(4 * n)
				for b.Loop() {
					run()
				}
			})
		}
	}
}
