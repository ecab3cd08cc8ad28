// Package models builds small gorgonia models, with seeded weights and data, for tests and benchmarks.
package models

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// A Net is a graph under construction. Its methods panic on a mistake in the model.
type Net struct {
	Graph  *G.ExprGraph
	Params G.Nodes
	Inputs G.Nodes // what Feed fills
	Norms  []*G.BatchNormOp
	Out    *G.Node
	Cost   *G.Node

	dtype tensor.Dtype
	rng   *rand.Rand
}

// New starts a graph whose weights depend on the seed alone.
func New(dtype tensor.Dtype, seed uint64) *Net {
	return &Net{Graph: G.NewGraph(), dtype: dtype, rng: rand.New(rand.NewPCG(seed, 0))}
}

// Tensor copies values into a tensor.
func Tensor(dtype tensor.Dtype, values []float64, shape ...int) *tensor.Dense {
	if dtype == tensor.Float64 {
		return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(slices.Clone(values)))
	}
	single := make([]float32, len(values))
	for i, x := range values {
		single[i] = float32(x)
	}
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(single))
}

// Floats copies a float scalar or tensor, exactly, into a slice.
func Floats(v G.Value) []float64 {
	switch data := v.Data().(type) {
	case float32:
		return []float64{float64(data)}
	case float64:
		return []float64{data}
	case []float32:
		wide := make([]float64, len(data))
		for i, x := range data {
			wide[i] = float64(x)
		}
		return wide
	}
	return slices.Clone(v.Data().([]float64))
}

// Normal returns n normally distributed numbers.
func Normal(rng *rand.Rand, deviation float64, n int) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = rng.NormFloat64() * deviation
	}
	return values
}

// Node adds an input that holds v.
func (n *Net) Node(name string, v G.Value) *G.Node {
	return G.NodeFromAny(n.Graph, v, G.WithName(name))
}

// Param adds a parameter; without a shape, a scalar.
func (n *Net) Param(name string, deviation float64, shape ...int) *G.Node {
	values := Normal(n.rng, deviation, tensor.Shape(shape).TotalSize())
	var v G.Value
	switch {
	case len(shape) > 0:
		v = Tensor(n.dtype, values, shape...)
	case n.dtype == tensor.Float32:
		v = G.NewF32(float32(values[0]))
	default:
		v = G.NewF64(values[0])
	}
	p := n.Node(name, v)
	n.Params = append(n.Params, p)
	return p
}

// Input adds an input for Feed to fill.
func (n *Net) Input(name string, shape ...int) *G.Node {
	in := G.NewTensor(n.Graph, n.dtype, len(shape), G.WithShape(shape...), G.WithName(name))
	n.Inputs = append(n.Inputs, in)
	return in
}

// Feed gives the inputs the samples first, first+1 and so on of an endless seeded data set.
// Integer inputs get indices below 10.
func (n *Net) Feed(first int) {
	for k, in := range n.Inputs {
		shape := in.Shape()
		var values []float64
		var indices []int
		for row := range shape[0] {
			rng := rand.New(rand.NewPCG(uint64(first+row), uint64(k+1)))
			values = append(values, Normal(rng, 1, shape[1:].TotalSize())...)
			indices = append(indices, rng.IntN(10))
		}
		v := tensor.New(tensor.WithBacking(indices))
		if in.Dtype() != tensor.Int {
			v = Tensor(in.Dtype(), values, shape...)
		}
		if err := G.Let(in, v); err != nil {
			panic(err)
		}
	}
}

// Linear adds a dense layer with the parameters wNAME and bNAME.
func (n *Net) Linear(name string, x *G.Node, width int) *G.Node {
	in := x.Shape()[1]
	product := G.Must(G.Mul(x, n.Param("w"+name, math.Sqrt(1/float64(in)), in, width)))
	return G.Must(G.BroadcastAdd(product, n.Param("b"+name, 0.1, 1, width), nil, []byte{0}))
}

// Norm adds a BatchNorm with its scale and bias.
func (n *Net) Norm(name string, x *G.Node) *G.Node {
	shape := slices.Repeat([]int{1}, x.Dims())
	shape[1] = x.Shape()[1]
	y, _, _, op, err := G.BatchNorm(x, n.Param("scale"+name, 1, shape...), n.Param("shift"+name, 1, shape...), 0.1, 1e-5)
	n.Norms = append(n.Norms, op)
	return G.Must(y, err)
}

// Fit makes the cost the mean squared difference between out and an input y, and differentiates it.
func (n *Net) Fit(out *G.Node) *Net {
	n.Out = out
	return n.Minimise(G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(out, n.Input("y", out.Shape()...))))))))
}

// Minimise differentiates cost.
func (n *Net) Minimise(cost *G.Node) *Net {
	n.Cost = cost
	if _, err := G.Grad(cost, n.Params...); err != nil {
		panic(err)
	}
	return n
}

// Weights returns a copy of each parameter.
func (n *Net) Weights() [][]float64 {
	var all [][]float64
	for _, p := range n.Params {
		all = append(all, Floats(p.Value()))
	}
	return all
}

// Gradients returns a copy of each parameter's gradient.
func (n *Net) Gradients() [][]float64 {
	var all [][]float64
	for _, p := range n.Params {
		grad, err := p.Grad()
		if err != nil {
			panic(err)
		}
		all = append(all, Floats(grad))
	}
	return all
}

// Statistics returns a copy of each BatchNorm's running mean and variance.
func (n *Net) Statistics() [][]float64 {
	var all [][]float64
	for _, op := range n.Norms {
		mean, variance := op.Stats()
		all = append(all, Floats(mean), Floats(variance))
	}
	return all
}

// Layers adds dense layers of the given widths, with G.Rectify between them.
func (n *Net) Layers(x *G.Node, widths ...int) *G.Node {
	for i, width := range widths {
		if i > 0 {
			x = G.Must(G.Rectify(x))
		}
		x = n.Linear(fmt.Sprint(i+1), x, width)
	}
	return x
}
