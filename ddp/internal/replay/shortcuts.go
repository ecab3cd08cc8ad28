package replay

import (
	"fmt"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
	"github.com/lockstep-go/lockstep/internal/kernel"
)

// A shortcut gives the bits of one of gorgonia's ops without its allocations and iterators.
type shortcut struct {
	first, second int                    // which operands it is given
	run           func(dst, a, b []byte) // overwrites dst
	addTo         func(dst, a, b []byte) // optional; adds to dst
	elementwise   bool                   // dst may be a
	mask          bool
}

// shortcutFor returns nil if v's op must be called.
func shortcutFor(v *vertex) *shortcut {
	if len(v.operands) == 0 || v.node.Shape().TotalSize() < 2 {
		return nil
	}
	switch v.node.Dtype() {
	case tensor.Float32:
		return typedShortcut[float32](v)
	case tensor.Float64:
		return typedShortcut[float64](v)
	}
	return nil
}

func typedShortcut[T inspect.Float](v *vertex) *shortcut {
	shape, first := v.node.Shape(), v.operands[0].node.Shape()
	if v.operands[0].node.Dtype() != v.node.Dtype() {
		return nil
	}
	switch v.kind {
	case inspect.Elementwise:
		return elementwise[T](v)
	case inspect.LinearAlgebra:
		return product[T](v)
	case inspect.Transpose:
		return transpose[T](first, inspect.Permutation(v.node.Op()))
	case inspect.Repeat:
		if axis := inspect.RepeatAxis(v.node.Op()); len(first) == len(shape) && first[axis] == 1 {
			return broadcast[T](shape[axis], shape[axis+1:].TotalSize())
		}
	case inspect.LookupGrad:
		if len(shape) == 2 && inspect.LookupAxis(v.node.Op()) == 0 {
			return scatterRows[T](shape[0], shape[1])
		}
	}
	return nil
}

func elementwise[T inspect.Float](v *vertex) *shortcut {
	shape, a, b := v.node.Shape(), v.operands[0].node, v.operands[1].node
	if !slices.Equal(a.Shape(), shape) || a.Dtype() != b.Dtype() {
		return nil
	}
	symbol, numeric := inspect.Operator(v.node.Op())
	s := &shortcut{second: 1, elementwise: true}
	switch {
	case b.IsScalar() && symbol == ">=" && numeric:
		s.run, s.mask = atLeast[T], true
	case !slices.Equal(b.Shape(), shape):
		return nil
	case symbol == "+":
		s.run = add[T]
	case symbol == "-":
		s.run = subtract[T]
	case symbol == "⊙":
		s.run = multiply[T]
	default:
		return nil
	}
	return s
}

func add[T inspect.Float](dst, a, b []byte) {
	if &dst[0] != &a[0] {
		copy(dst, a)
	}
	kernel.Add(inspect.As[T](dst), inspect.As[T](b))
}

func subtract[T inspect.Float](dst, a, b []byte) {
	out := inspect.As[T](dst)
	x, y := inspect.As[T](a)[:len(out)], inspect.As[T](b)[:len(out)]
	for i := range out {
		out[i] = x[i] - y[i]
	}
}

func multiply[T inspect.Float](dst, a, b []byte) {
	out := inspect.As[T](dst)
	x, y := inspect.As[T](a)[:len(out)], inspect.As[T](b)[:len(out)]
	for i := range out {
		out[i] = x[i] * y[i]
	}
}

// atLeast is the mask of G.Rectify. It compiles without a branch, which would be mispredicted half the time.
func atLeast[T inspect.Float](dst, a, b []byte) {
	out, limit := inspect.As[T](dst), inspect.As[T](b)[0]
	x := inspect.As[T](a)[:len(out)]
	truth := [2]T{0, 1}
	for i := range out {
		var reached uint8
		if x[i] >= limit {
			reached = 1
		}
		out[i] = truth[reached&1]
	}
}

// product makes the BLAS call that gorgonia makes. With a dimension of 1 gorgonia's differs, so it is left to the op.
func product[T inspect.Float](v *vertex) *shortcut {
	transA, transB, ok := inspect.MatrixProduct(v.node.Op())
	shape, a, b := v.node.Shape(), v.operands[0].node.Shape(), v.operands[1].node.Shape()
	if !ok || len(a) != 2 || len(b) != 2 || min(a[0], a[1], b[0], b[1]) < 2 || v.operands[1].node.Dtype() != v.node.Dtype() {
		return nil
	}
	m, n, k := shape[0], shape[1], a[1]
	tA, tB := blas.NoTrans, blas.NoTrans
	if transA {
		tA, k = blas.Trans, a[0]
	}
	if transB {
		tB = blas.Trans
	}
	single := v.node.Dtype() == tensor.Float32
	gemm := func(beta float32) func(dst, x, y []byte) {
		return func(dst, x, y []byte) {
			if single {
				tensor.WhichBLAS().Sgemm(tA, tB, m, n, k, 1, inspect.As[float32](x), a[1],
					inspect.As[float32](y), b[1], beta, inspect.As[float32](dst), n)
			} else {
				tensor.WhichBLAS().Dgemm(tA, tB, m, n, k, 1, inspect.As[float64](x), a[1],
					inspect.As[float64](y), b[1], float64(beta), inspect.As[float64](dst), n)
			}
		}
	}
	return &shortcut{second: 1, run: gemm(0), addTo: gemm(1)}
}

// broadcast repeats each block of the operand.
func broadcast[T inspect.Float](times, block int) *shortcut {
	return &shortcut{run: func(dst, a, _ []byte) {
		out := inspect.As[T](dst)
		for in := inspect.As[T](a); len(in) > 0; in, out = in[block:], out[times*block:] {
			for filled := copy(out, in[:block]); filled < times*block; {
				filled += copy(out[filled:times*block], out[:filled])
			}
		}
	}}
}

func transpose[T inspect.Float](from tensor.Shape, axes []int) *shortcut {
	if len(axes) != len(from) {
		return nil
	}
	sizes, strides := make([]int, len(axes)), make([]int, len(axes))
	for i, axis := range axes {
		sizes[i], strides[i] = from[axis], from[axis+1:].TotalSize()
	}
	return &shortcut{run: func(dst, a, _ []byte) { gather(inspect.As[T](dst), inspect.As[T](a), sizes, strides) }}
}

// gather fills out, in row-major order, from a strided view of in.
func gather[T inspect.Float](out, in []T, sizes, strides []int) {
	stride := strides[0]
	if len(sizes) == 1 {
		for i := range out {
			out[i] = in[i*stride]
		}
		return
	}
	block := len(out) / sizes[0]
	for i := range sizes[0] {
		gather(out[i*block:(i+1)*block], in[i*stride:], sizes[1:], strides[1:])
	}
}

// scatterRows is the gradient of an embedding: it adds each row of a to the row that b names.
func scatterRows[T inspect.Float](rows, width int) *shortcut {
	addTo := func(dst, a, b []byte) {
		out, in := inspect.As[T](dst), inspect.As[T](a)
		for i, row := range inspect.As[int](b) {
			if row < 0 || row >= rows {
				panic(fmt.Sprintf("the index %d is outside a table of %d rows", row, rows))
			}
			kernel.Add(out[row*width:][:width], in[i*width:][:width])
		}
	}
	return &shortcut{first: 1, second: 2, addTo: addTo, run: func(dst, a, b []byte) {
		clear(dst)
		addTo(dst, a, b)
	}}
}
