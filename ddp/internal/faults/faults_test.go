// Package faults_test shows the faults that docs/gorgonia.md lists, on gorgonia alone, and that the way around each works.
package faults_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/models"
)

func run(t *testing.T, net *models.Net) {
	require.NoError(t, G.NewTapeMachine(net.Graph, G.BindDualValues(net.Params...)).RunAll())
}

func dropoutMask(rng *rand.Rand, p float32, shape ...int) *tensor.Dense {
	mask := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range mask {
		if rng.Float32() >= p {
			mask[i] = 1 / (1 - p)
		}
	}
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(mask))
}

func TestDropoutsGradient(t *testing.T) {
	largestGradient := func(drop func(net *models.Net, x *G.Node) *G.Node) (largest float64) {
		net := models.New(tensor.Float32, 1)
		run(t, net.Minimise(G.Must(G.Sum(drop(net, net.Param("x", 1, 20, 20))))))
		for _, g := range net.Gradients()[0] {
			largest = max(largest, g)
		}
		return largest
	}
	for p, got := range map[float64]float64{0: 0, 0.2: 1 / 0.2, 0.5: 2} {
		assert.InDelta(t, got, largestGradient(func(_ *models.Net, x *G.Node) *G.Node { return G.Must(G.Dropout(x, p)) }), 1e-6)
	}
	assert.InDelta(t, 1/0.8, largestGradient(func(net *models.Net, x *G.Node) *G.Node {
		return G.Must(G.HadamardProd(x, net.Node("mask", dropoutMask(rand.New(rand.NewPCG(1, 2)), 0.2, 20, 20))))
	}), 1e-6)
}

func centre(logits *G.Node) *G.Node {
	top := G.Must(G.Reshape(G.Must(G.Max(logits, 1)), tensor.Shape{logits.Shape()[0], 1}))
	return G.Must(G.BroadcastSub(logits, top, nil, []byte{1}))
}

func TestSoftMaxOfARowFarBelowTheFirst(t *testing.T) {
	lastRow := func(prepare func(*G.Node) *G.Node) (probability, gradient float64) {
		net := models.New(tensor.Float32, 1)
		logits := net.Node("logits", models.Tensor(tensor.Float32, []float64{200, 199, 0, 1}, 2, 2))
		net.Params = G.Nodes{logits}
		var read G.Value
		out := G.Must(G.SoftMax(prepare(logits)))
		G.Read(out, &read)
		last := net.Node("last", models.Tensor(tensor.Float32, []float64{0, 0, 0, 1}, 2, 2))
		run(t, net.Minimise(G.Must(G.Sum(G.Must(G.HadamardProd(out, last))))))
		return models.Floats(read)[3], net.Gradients()[0][3]
	}
	probability, _ := lastRow(func(x *G.Node) *G.Node { return x })
	assert.True(t, math.IsNaN(probability))
	want := 1 / (1 + math.Exp(-1))
	probability, gradient := lastRow(centre)
	assert.InDelta(t, want, probability, 1e-6)
	assert.InDelta(t, want*(1-want), gradient, 1e-6)
}

func globalAveragePool(x *G.Node) *G.Node {
	s := x.Shape()
	planes := G.Must(G.Reshape(x, tensor.Shape{s[0] * s[1], s[2] * s[3]}))
	return G.Must(G.Reshape(G.Must(G.Mean(planes, 1)), tensor.Shape{s[0], s[1]}))
}

func TestGlobalAveragePoolingByMean(t *testing.T) {
	net := models.New(tensor.Float64, 1)
	x := net.Param("x", 1, 2, 3, 2, 2)
	var read G.Value
	pooled := globalAveragePool(x)
	G.Read(pooled, &read)
	plane := net.Weights()[0][20:]
	run(t, net.Minimise(G.Must(G.Sum(pooled))))
	assert.InDelta(t, (plane[0]+plane[1]+plane[2]+plane[3])/4, models.Floats(read)[5], 1e-15)
	assert.Equal(t, 0.25, net.Gradients()[0][7])
}

func TestATapeMachineErasesBatchNormStatistics(t *testing.T) {
	net := models.New(tensor.Float64, 1).ConvNet(4)
	net.Feed(0)
	run(t, net)
	learnt := net.Statistics()
	G.NewTapeMachine(net.Graph, G.EvalMode())
	assert.Equal(t, learnt, net.Statistics())
	G.NewTapeMachine(net.Graph)
	assert.Equal(t, []float64{0, 0, 0}, net.Statistics()[0])
}

func TestAdamWLeavesTheWeightsAlone(t *testing.T) {
	net := models.New(tensor.Float64, 1).MLP(4)
	net.Feed(0)
	run(t, net)
	before := net.Weights()
	require.NoError(t, G.NewAdamW(G.WithLearnRate(0.1)).Step(G.NodesToValueGrads(net.Params)))
	assert.Equal(t, before, net.Weights())
}

func TestMomentumGivesAScalarNoMomentum(t *testing.T) {
	w := G.NodeFromAny(G.NewGraph(), G.NewF64(0), G.WithName("w"))
	momentum := G.NewMomentum(G.WithLearnRate(1), G.WithMomentum(0.5))
	for range 2 {
		G.WithGrad(G.NewF64(1))(w)
		require.NoError(t, momentum.Step([]G.ValueGrad{w}))
	}
	assert.Equal(t, -2.0, w.Value().Data(), "with momentum it would be -2.5")
}
