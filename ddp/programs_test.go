package ddp_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
)

// A head takes a batch of rows of 12 to some result for each row, independently of the other rows.
type head func(n *models.Net, h *G.Node, batch int) *G.Node

func shaped(h *G.Node, shape ...int) *G.Node { return G.Must(G.Reshape(h, shape)) }

func broadcastHeads() map[string]head {
	heads := map[string]head{}
	for name, op := range map[string]func(a, b *G.Node, left, right []byte) (*G.Node, error){
		"add": G.BroadcastAdd, "subtract": G.BroadcastSub, "multiply": G.BroadcastHadamardProd,
	} {
		heads[name+" a vector"] = func(n *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(op(n.Param("p", 1, 12), h, []byte{0}, nil))
		}
		heads[name+" along two axes"] = func(n *models.Net, h *G.Node, batch int) *G.Node {
			return G.Must(op(shaped(h, batch, 3, 4), n.Param("p", 1, 1, 3, 1), nil, []byte{0, 2}))
		}
		heads[name+" by channel"] = func(n *models.Net, h *G.Node, batch int) *G.Node {
			return G.Must(op(shaped(h, batch, 3, 2, 2), n.Param("p", 1, 1, 3, 1, 1), nil, []byte{0, 2, 3}))
		}
		heads[name+" a row's mean"] = func(_ *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(op(h, G.Must(G.Mean(h, 1)), nil, []byte{1}))
		}
	}
	return heads
}

func otherHeads() map[string]head {
	return map[string]head{
		"one minus": func(_ *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(G.HadamardProd(G.Must(G.Sub(G.NewConstant(1.0), G.Must(G.Sigmoid(h)))), h))
		},
		"scalars": func(n *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(G.Add(G.Must(G.Mul(h, n.Param("m", 1))), n.Param("c", 1)))
		},
		"vector of weights": func(n *models.Net, h *G.Node, _ int) *G.Node { return G.Must(G.Mul(h, n.Param("p", 1, 12))) },
		"one output":        func(n *models.Net, h *G.Node, _ int) *G.Node { return n.Linear("out", h, 1) },
		"concatenated with itself": func(n *models.Net, h *G.Node, _ int) *G.Node {
			return n.Linear("out", G.Must(G.Concat(1, h, G.Must(G.Tanh(h)), n.Linear("side", h, 2))), 3)
		},
		"gates": func(_ *models.Net, h *G.Node, _ int) *G.Node {
			left, right := G.Must(G.Slice(h, nil, G.S(0, 6))), G.Must(G.Slice(h, nil, G.S(6, 12)))
			return G.Must(G.HadamardProd(G.Must(G.Sigmoid(left)), G.Must(G.Tanh(right))))
		},
		"time steps": func(n *models.Net, h *G.Node, batch int) *G.Node {
			steps, w := shaped(h, batch, 3, 4), n.Param("p", 0.5, 4, 4)
			state := G.Must(G.Mul(G.Must(G.Slice(steps, nil, G.S(0))), w))
			return G.Must(G.Mul(G.Must(G.Add(state, G.Must(G.Slice(steps, nil, G.S(2))))), w))
		},
		"columns as samples": func(n *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(G.Transpose(G.Must(G.Mul(n.Param("p", 0.5, 5, 12), G.Must(G.Transpose(h))))))
		},
		"permuted": func(n *models.Net, h *G.Node, batch int) *G.Node {
			return n.Linear("out", shaped(G.Must(G.Transpose(shaped(h, batch, 3, 4), 0, 2, 1)), batch, 12), 2)
		},
		"reshaped weights": func(n *models.Net, h *G.Node, _ int) *G.Node {
			return G.Must(G.Mul(h, shaped(n.Param("p", 0.5, 36), 12, 3)))
		},
		"convolution": func(n *models.Net, h *G.Node, batch int) *G.Node {
			image := shaped(n.Linear("wide", h, 32), batch, 2, 4, 4)
			image = G.Must(G.Conv2d(image, n.Param("p", 0.3, 3, 2, 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
			image = G.Must(G.MaxPool2D(G.Must(G.Rectify(image)), tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}))
			return G.Must(G.SoftMax(n.Linear("out", shaped(image, batch, 12), 4)))
		},
		"residual": func(n *models.Net, h *G.Node, _ int) *G.Node {
			twice := G.Must(G.Add(h, h))
			return G.Must(G.Sub(G.Must(G.Add(twice, G.Must(G.Mul(twice, n.Param("p", 0.3, 12, 12))))), h))
		},
	}
}

// penalised adds a penalty on the weights, and a parameter whose gradient is the constant that seeds the loss.
func penalised(net *models.Net, out *G.Node) *models.Net {
	cost := G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(out, net.Input("y", out.Shape()...)))))))
	cost = G.Must(G.Add(cost, G.Must(G.Mul(G.NewConstant(0.01), square(net.Params[0])))))
	return net.Minimise(G.Must(G.Add(cost, net.Param("offset", 1))))
}

// matchStock trains three ranks, and one of gorgonia's machines on their batches together. between follows each step.
func matchStock(t *testing.T, model func(*models.Net, int) *models.Net, solver func() G.Solver, between func(*models.Net) error) {
	const size, batch, steps = 3, 2, 3
	loop := func(net *models.Net, vm G.VM, first int) (err error) {
		s := solver()
		for step := 0; step < steps && err == nil; step++ {
			net.Feed(step*size*batch + first)
			err = errors.Join(vm.RunAll(), s.Step(G.NodesToValueGrads(net.Params)), between(net))
			vm.Reset()
		}
		return err
	}
	whole := model(newNet(0), size*batch)
	require.NoError(t, loop(whole, G.NewTapeMachine(whole.Graph, G.BindDualValues(whole.Params...)), 0))
	nets := build(size, func(net *models.Net, _ int) *models.Net { return model(net, batch) })
	train(t, nets, same(ddp.Config{BucketBytes: 300, DriftCheckEvery: 1}), func(r replica) error {
		return loop(r.Net, r.Model, r.rank*batch)
	})
	requireEqualReplicas(t, nets)
	requireClose(t, whole.Weights(), nets[0].Weights(), 1e-10)
}

func nothing(*models.Net) error { return nil }

func TestOrdinaryModelsMatchOneProcess(t *testing.T) {
	for _, heads := range []map[string]head{broadcastHeads(), otherHeads()} {
		for name, head := range heads {
			t.Run(name, func(t *testing.T) {
				matchStock(t, func(net *models.Net, batch int) *models.Net {
					return penalised(net, head(net, net.Linear("in", net.Input("x", batch, 5), 12), batch))
				}, sgd, nothing)
			})
		}
	}
}

func gorgoniasSolvers(options ...G.SolverOpt) []func() G.Solver {
	return []func() G.Solver{
		func() G.Solver { return G.NewVanillaSolver(options...) },
		func() G.Solver { return G.NewMomentum(options...) },
		func() G.Solver { return G.NewAdamSolver(options...) },
		func() G.Solver { return G.NewRMSPropSolver(options...) },
		func() G.Solver { return G.NewAdaGradSolver(options...) },
	}
}

func TestGorgoniasSolversMatchOneProcess(t *testing.T) {
	for _, solver := range gorgoniasSolvers(G.WithLearnRate(0.01), G.WithBatchSize(6), G.WithClip(0.02), G.WithL2Reg(1e-3)) {
		t.Run(fmt.Sprintf("%T", solver()), func(t *testing.T) { matchStock(t, (*models.Net).Tied, solver, nothing) })
	}
}

func TestWhatProgramsDoBetweenStepsMatchesOneProcess(t *testing.T) {
	for name, between := range map[string]func(*models.Net) error{
		"Let on the parameters": func(net *models.Net) (err error) {
			for _, p := range net.Params {
				copied, _ := G.CloneValue(p.Value())
				err = errors.Join(err, G.Let(p, copied))
			}
			return err
		},
		"a gradient written by hand": func(net *models.Net) error {
			for _, p := range net.Params {
				if grad, _ := p.Grad(); !p.IsScalar() {
					grad.(*tensor.Dense).SetF64(1, 0.25)
				}
			}
			return nil
		},
		"another machine on the graph": func(net *models.Net) error { return G.NewTapeMachine(net.Graph).RunAll() },
		"another machine on the forward part": func(net *models.Net) error {
			return G.NewTapeMachine(net.Graph.SubgraphRoots(net.Out)).RunAll()
		},
		"a Lisp machine on the forward part": func(net *models.Net) error {
			return G.NewLispMachine(net.Graph.SubgraphRoots(net.Out), G.ExecuteFwdOnly()).RunAll()
		},
		"drawing the graph": func(net *models.Net) error { net.Graph.ToDot(); return nil },
	} {
		for kind, model := range map[string]func(*models.Net, int) *models.Net{"mlp": (*models.Net).MLP, "tied": (*models.Net).Tied} {
			t.Run(name+"/"+kind, func(t *testing.T) { matchStock(t, model, sgd, between) })
		}
	}
}
