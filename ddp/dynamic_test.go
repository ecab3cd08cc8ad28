package ddp_test

import (
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/pg"
)

// branches has a trunk, two branches and a scalar, and no ops.
func branches(net *models.Net, _ int) *models.Net {
	for _, name := range []string{"trunk", "a", "b"} {
		net.Param(name, 0.5, 4, 4)
	}
	net.Param("gain", 1)
	return net
}

// over builds one batch's cost in net, on the tensors of params, through the trunk and the given branch.
func over(net *models.Net, params G.Nodes, branch, first, batch int) *models.Net {
	var used G.Nodes
	for _, p := range []*G.Node{params[0], params[branch], params[3]} {
		if p.Graph() != net.Graph {
			p = net.Node(p.Name(), p.Value())
		}
		used = append(used, p)
	}
	x := net.Input("x", batch, 4)
	out := G.Must(G.Mul(G.Must(G.Tanh(G.Must(G.Mul(x, used[0])))), used[1]))
	cost := G.Must(G.Mul(G.Must(G.Mean(G.Must(G.Square(out)))), used[2]))
	net.Feed(first)
	return &models.Net{Graph: net.Graph, Params: used, Inputs: G.Nodes{x}, Cost: cost}
}

func runTape(net *models.Net) error {
	return G.NewTapeMachine(net.Graph, G.BindDualValues(net.Params...)).RunAll()
}

func runLisp(net *models.Net) error { return G.NewLispMachine(net.Graph).RunAll() }

// wholeBatch returns the gradients of the trunk, the branch and the gain.
func wholeBatch(t *testing.T, branch, first, batch int) [][]float64 {
	net := over(newNet(0), branches(newNet(0), 0).Params, branch, first, batch)
	require.NoError(t, runTape(net.Minimise(net.Cost)))
	return net.Gradients()
}

func TestDynamicGraphsOfEveryKind(t *testing.T) {
	for name, c := range map[string]struct {
		own, symbolic bool
		run           func(*models.Net) error
	}{
		"new graphs, tape machine": {symbolic: true, run: runTape},
		"new graphs, Lisp machine": {run: runLisp},
		"own graph, Lisp machine":  {own: true, run: runLisp},
	} {
		t.Run(name, func(t *testing.T) {
			nets := build(2, branches)
			graphs := make([][]*models.Net, 2)
			for rank, net := range nets {
				for pass, batch := range []int{2 + rank, 5 - rank} {
					home := newNet(0)
					if c.own {
						home = net
					}
					graph := over(home, net.Params, 1, 7*rank+pass*(2+rank), batch)
					if c.symbolic {
						graph.Minimise(graph.Cost)
					}
					home.Inputs, graph.Graph = nil, graph.Graph.SubgraphRoots(append(derivs(graph.Params), graph.Cost)...)
					graphs[rank] = append(graphs[rank], graph)
				}
			}
			train(t, nets, same(ddp.Config{Dynamic: true, BucketBytes: 64}), func(r replica) error {
				first, last := graphs[r.rank][0], graphs[r.rank][1]
				r.SetBatchWeight(float64(first.Inputs[0].Shape()[0]))
				err := errors.Join(c.run(first), r.Collect(first.Graph))
				r.SetBatchWeight(float64(last.Inputs[0].Shape()[0]))
				err = errors.Join(err, c.run(last), r.Reduce(r.ctx, last.Graph))
				assert.Equal(t, G.Nodes{r.Params[0], r.Params[1], r.Params[3]}, r.Used())
				return err
			})
			want, got := wholeBatch(t, 1, 0, 14), nets[1].Gradients()
			requireClose(t, want, [][]float64{got[0], got[1], got[3]}, 1e-14)
			requireClose(t, want, graphs[0][1].Gradients(), 1e-14)
			assert.Equal(t, make([]float64, 16), got[2])
		})
	}
}

func derivs(params G.Nodes) (nodes G.Nodes) {
	for _, p := range params {
		if p.Deriv() != nil {
			nodes = append(nodes, p.Deriv())
		}
	}
	return nodes
}

// cached builds one graph for each branch on each rank, to be run many times.
func cached(nets []*models.Net) [][3]*models.Net {
	graphs := make([][3]*models.Net, len(nets))
	for rank, net := range nets {
		for branch := 1; branch <= 2; branch++ {
			graph := over(newNet(0), net.Params, branch, 4*rank, 4)
			graphs[rank][branch] = graph.Minimise(graph.Cost)
		}
	}
	return graphs
}

func (r replica) stepThrough(graph *models.Net, solver G.Solver) error {
	if err := errors.Join(runTape(graph), r.Reduce(r.ctx, graph.Graph)); err != nil {
		return err
	}
	return solver.Step(G.NodesToValueGrads(r.Used()))
}

func TestABranchThatNoRankUsesDoesNotMove(t *testing.T) {
	for _, static := range []bool{false, true} {
		nets := build(3, branches)
		graphs, solvers := cached(nets), make([]*solver.SGD, 3)
		train(t, nets, func(rank int) ddp.Config {
			solvers[rank] = solver.NewSGD(solver.SGDConfig{LearnRate: 0.1, Momentum: 0.9, WeightDecay: 0.1})
			return ddp.Config{Dynamic: true, StaticUse: static, Solver: solvers[rank], BucketBytes: 64, DriftCheckEvery: 1}
		}, func(r replica) (err error) {
			if !static { // gives the branch momentum
				err = r.stepThrough(graphs[r.rank][1+r.rank%2], solvers[r.rank])
			}
			before := r.Weights()
			for range 2 * r.rank {
				err = errors.Join(err, r.stepThrough(graphs[r.rank][1], solvers[r.rank]))
			}
			err = errors.Join(err, r.Join(r.ctx), r.stepThrough(graphs[r.rank][1], solvers[r.rank]))
			assert.Equal(t, before[2], r.Weights()[2])
			assert.NotEqual(t, before[1], r.Weights()[1])
			stats := r.Recorder().Stats()
			assert.Equal(t, int64(16*8), stats.UnusedBytes)
			return err
		})
		requireEqualReplicas(t, nets)
	}
}

func TestAGraphThatIsRunAgainStartsFromZero(t *testing.T) {
	nets := build(2, branches)
	graphs := cached(nets)
	train(t, nets, same(ddp.Config{Dynamic: true}), func(r replica) (err error) {
		for _, branch := range []int{1, 2, 1} {
			err = errors.Join(err, r.stepThrough(graphs[r.rank][branch], G.NewVanillaSolver(G.WithLearnRate(0))))
		}
		return errors.Join(err, runTape(graphs[r.rank][2]), r.Reduce(r.ctx, graphs[r.rank][2].Graph))
	})
	requireClose(t, wholeBatch(t, 2, 0, 8), graphs[1][2].Gradients(), 1e-14)
}

func TestTwoGraphsThatRunBeforeEitherIsHandedOver(t *testing.T) {
	r := wrap(t, branches(newNet(0), 0), ddp.Config{Dynamic: true})
	graphs := cached([]*models.Net{r.Net})[0]
	a, b := wholeBatch(t, 1, 0, 4), wholeBatch(t, 2, 0, 4)
	for range 2 { // the second time, the graphs share their gradients
		require.NoError(t, errors.Join(runTape(graphs[1]), runTape(graphs[2]), r.Collect(graphs[1].Graph), r.Reduce(r.ctx, graphs[2].Graph)))
		got := r.Gradients()
		requireClose(t, [][]float64{a[1], b[1], {a[2][0] + b[2][0]}}, got[1:], 1e-14)
		require.NoError(t, G.NewVanillaSolver(G.WithLearnRate(0)).Step(G.NodesToValueGrads(r.Used())))
	}
}

func TestStaticUseRefusesAChange(t *testing.T) {
	nets := build(2, branches)
	graphs := cached(nets)
	errs := attempt(t, nets, same(ddp.Config{Dynamic: true, StaticUse: true}), func(r replica) error {
		return errors.Join(r.stepThrough(graphs[r.rank][1], sgd()), r.stepThrough(graphs[r.rank][1+r.rank], sgd()))
	})
	require.ErrorContains(t, errs[0], `rank 1 used "b"`)
	require.ErrorContains(t, errs[1], "StaticUse forbids")
	require.ErrorIs(t, errs[1], pg.ErrInvalid)
}

func TestRunningStatisticsOfADynamicModelFollowRankZero(t *testing.T) {
	nets, machines := convNets(4, 4, 4), make([]G.VM, 3)
	for rank, net := range nets {
		machines[rank] = G.NewTapeMachine(net.Graph, G.BindDualValues(net.Params...))
	}
	step := func(r replica, first int, spoil bool) error {
		defer machines[r.rank].Reset()
		if r.Feed(first); spoil {
			r.Inputs[1].Value().(*tensor.Dense).SetF64(0, math.NaN())
		}
		return errors.Join(machines[r.rank].RunAll(), r.Reduce(r.ctx, r.Graph))
	}
	want := runStock(t, newNet(0).ConvNet(4), 0).Statistics()
	train(t, nets, same(ddp.Config{Dynamic: true, SkipNonFinite: true}), func(r replica) error {
		assert.NoError(t, step(r, 4*r.rank, false))
		assert.Equal(t, want, r.Statistics())
		if r.rank > 0 {
			assert.ErrorIs(t, step(r, 100, r.rank == 2), ddp.ErrSkipped)
			assert.Equal(t, want, r.Statistics(), "a skipped step leaves no trace")
			assert.NoError(t, step(r, 200*r.rank, false))
		}
		return r.Join(r.ctx)
	})
	requireEqualReplicas(t, nets)
	assert.NotEqual(t, want, nets[0].Statistics())
}

func TestADynamicModelWarnsOnceOfWhatItCannotPutRight(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	r := wrap(t, branches(newNet(0), 0), ddp.Config{Dynamic: true, Logger: zap.New(core)})
	for range 2 {
		net := newNet(0)
		net.Params = G.Nodes{net.Node("trunk", r.Params[0].Value())}
		net.Fit(G.Must(G.Dropout(net.Norm("n", G.Must(G.Mul(net.Input("x", 3, 4), net.Params[0]))), 0.2))).Feed(0)
		require.NoError(t, errors.Join(runTape(net), r.Reduce(r.ctx, net.Graph)))
	}
	assert.Equal(t, 1, logs.FilterMessageSnippet("Dropout").Len())
	assert.Equal(t, 1, logs.FilterMessageSnippet("BatchNorm").Len())
}

func TestMisuseOfDynamicModels(t *testing.T) {
	r := wrap(t, branches(newNet(0), 0), ddp.Config{Dynamic: true})
	assert.True(t, r.Recorder().Stats().Model.Dynamic)
	require.ErrorContains(t, r.RunAll(), "give it to Reduce")
	require.ErrorContains(t, r.Evaluate(), "no graph for Evaluate")
	require.ErrorContains(t, r.Reduce(r.ctx, nil), "the graph is nil")

	graph := over(newNet(0), r.Params, 1, 0, 4)
	require.ErrorContains(t, r.Reduce(r.ctx, graph.Graph), "run it first")
	require.NoError(t, G.NewTapeMachine(graph.Minimise(graph.Cost).Graph).RunAll())
	require.ErrorContains(t, r.Reduce(r.ctx, graph.Graph), "BindDualValues")
	require.NoError(t, G.Let(graph.Params[0], r.Params[0].Value().(*tensor.Dense).Clone()))
	require.ErrorContains(t, r.Collect(graph.Graph), `"trunk" does not hold the tensor`)
	require.NoError(t, G.Let(graph.Params[0], r.Params[0].Value()))
	require.NoError(t, runTape(graph))
	r.SetBatchWeight(-1)
	require.ErrorContains(t, r.Reduce(r.ctx, graph.Graph), "not negative")
	require.NoError(t, r.Reduce(r.ctx, graph.Graph))
	assert.Equal(t, wholeBatch(t, 1, 0, 4), graph.Gradients(), "the refusals have lost nothing")

	static := wrap(t, newNet(0).MLP(4), ddp.Config{})
	require.ErrorContains(t, static.Reduce(static.ctx, static.Graph), "need Config.Dynamic")

	twins := branches(newNet(0), 0)
	_, err := ddp.New(r.ctx, r.group, append(twins.Params, twins.Node("twin", twins.Params[1].Value())), ddp.Config{Dynamic: true})
	require.ErrorContains(t, err, `"a" and "twin" hold one tensor`)
}
