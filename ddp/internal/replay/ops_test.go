package replay

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/models"
)

// A layer adds ops to a 4×6 matrix.
type layer func(n *models.Net, h *G.Node, name string) (*G.Node, error)

func unary(op func(*G.Node) (*G.Node, error)) layer {
	return func(_ *models.Net, h *G.Node, _ string) (*G.Node, error) { return op(h) }
}

func withParam(op func(a, b *G.Node) (*G.Node, error), shape ...int) layer {
	return func(n *models.Net, h *G.Node, name string) (*G.Node, error) {
		return op(h, n.Param(name, 0.5, shape...))
	}
}

func reshaped(h *G.Node, shape ...int) *G.Node { return G.Must(G.Reshape(h, shape)) }

// shapeKeeping layers can be stacked in any order.
func shapeKeeping() []layer {
	return []layer{
		unary(G.Tanh), unary(G.Sigmoid), unary(G.Rectify), unary(G.Neg), unary(G.Softplus), unary(G.Sin), unary(G.Mish),
		unary(func(h *G.Node) (*G.Node, error) { return G.LeakyRelu(h, 0.1) }),
		unary(func(h *G.Node) (*G.Node, error) { return G.SoftMax(h) }),
		unary(func(h *G.Node) (*G.Node, error) { return G.HadamardProd(h, h) }),
		unary(func(h *G.Node) (*G.Node, error) { return G.Add(h, G.Must(G.Cos(h))) }),
		unary(func(h *G.Node) (*G.Node, error) { return G.Sub(h, G.Must(G.Mean(h))) }),
		withParam(G.Add, 4, 6), withParam(G.Sub, 4, 6), withParam(G.HadamardProd, 4, 6), withParam(G.Mul, 6, 6), withParam(G.Mul),
		withParam(func(h, w *G.Node) (*G.Node, error) { return G.Mul(w, h) }, 4, 4),
		withParam(func(h, w *G.Node) (*G.Node, error) { return G.Sub(w, h) }, 4, 6),
		withParam(func(h, w *G.Node) (*G.Node, error) { return G.HadamardDiv(h, G.Must(G.Exp(w))) }, 4, 6),
		withParam(func(h, w *G.Node) (*G.Node, error) { return G.Mul(h, G.Must(G.Transpose(w))) }, 6, 6),
		withParam(func(h, b *G.Node) (*G.Node, error) { return G.BroadcastAdd(h, b, nil, []byte{0}) }, 6),
		withParam(func(h, b *G.Node) (*G.Node, error) { return G.BroadcastHadamardProd(b, h, []byte{1}, nil) }, 4, 1),
		func(n *models.Net, h *G.Node, name string) (*G.Node, error) { return n.Norm(name, h), nil },
	}
}

// reshaping layers end a model. Vectors have 8 elements, as the rounding of gonum's float32 dot product
// depends on its operand's alignment, which for 6 is left to chance.
func reshaping() map[string]layer {
	return map[string]layer{
		"none":          unary(func(h *G.Node) (*G.Node, error) { return h, nil }),
		"matrix-vector": withParam(func(h, w *G.Node) (*G.Node, error) { return G.Mul(reshaped(h, 3, 8), w) }, 8),
		"one column":    withParam(func(h, w *G.Node) (*G.Node, error) { return G.Mul(reshaped(h, 3, 8), w) }, 8, 1),
		"sum":           unary(func(h *G.Node) (*G.Node, error) { return G.Sum(h, 1) }),
		"max":           unary(func(h *G.Node) (*G.Node, error) { return G.Max(h, 1) }),
		"row":           unary(func(h *G.Node) (*G.Node, error) { return G.Slice(h, G.S(2)) }),
		"columns":       unary(func(h *G.Node) (*G.Node, error) { return G.Slice(h, nil, G.S(1, 4)) }),
		"concat":        withParam(func(h, w *G.Node) (*G.Node, error) { return G.Concat(0, h, w) }, 2, 6),
		"permute":       unary(func(h *G.Node) (*G.Node, error) { return G.Transpose(reshaped(h, 2, 3, 4), 2, 0, 1) }),
		"batched": withParam(func(h, w *G.Node) (*G.Node, error) {
			return G.BatchedMatMul(reshaped(h, 2, 2, 6), w)
		}, 2, 6, 3),
		"average pool": unary(func(h *G.Node) (*G.Node, error) {
			return G.AveragePool2D(reshaped(h, 1, 1, 4, 6), tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2})
		}),
	}
}

func randomNet(seed uint64, last layer) *models.Net {
	rng, layers := rand.New(rand.NewPCG(seed, 0)), shapeKeeping()
	net := models.New([]tensor.Dtype{tensor.Float32, tensor.Float64}[seed%2], seed)
	earlier := G.Nodes{net.Linear("in", net.Input("x", 4, 3), 6)}
	for i := range 5 {
		h := G.Must(layers[rng.IntN(len(layers))](net, earlier[i], fmt.Sprint("p", i)))
		if rng.IntN(3) == 0 {
			h = G.Must(G.Add(h, earlier[rng.IntN(i+1)]))
		}
		earlier = append(earlier, h)
	}
	return net.Fit(G.Must(last(net, earlier[5], "last")))
}

func TestRandomGraphsGiveTheTapeMachinesBits(t *testing.T) {
	endings := reshaping()
	for i, name := range slices.Sorted(maps.Keys(endings)) {
		t.Run(name, func(t *testing.T) {
			for seed := uint64(100 * i); seed < uint64(100*i+6); seed++ {
				stock, ours := randomNet(seed, endings[name]), randomNet(seed, endings[name])
				tape, h := G.NewTapeMachine(stock.Graph, G.BindDualValues(stock.Params...)), compile(t, ours)
				for pass := range 2 {
					stock.Feed(pass)
					ours.Feed(pass)
					require.NoError(t, tape.RunAll(), "seed %d", seed)
					tape.Reset()
					h.train(t)
					for k, want := range stock.Gradients() {
						require.Equal(t, bits(want), bits(models.Floats(h.grads[k])), "seed %d, %s", seed, ours.Params[k].Name())
					}
				}
			}
		})
	}
}
