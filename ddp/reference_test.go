package ddp_test

import (
	"compress/gzip"
	"encoding/json"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/hooks"
)

// A recordedRun is a training run of PyTorch's DistributedDataParallel.
type recordedRun struct {
	Name      string
	DType     string
	Hook      string `json:"comm_hook"`
	Unused    bool   `json:"find_unused_parameters"`
	Optimizer struct {
		Name              string
		LR, Momentum, Eps float64
		Betas             [2]float64
		Decay             float64 `json:"weight_decay"`
	}
	Join *struct {
		ByInitial bool `json:"divide_by_initial_world_size"`
	}
	Parameters []struct {
		Name    string
		Shape   []int
		Initial []float64
	}
	Batches        [][]recordedBatch    `json:"batches_by_rank"`
	FirstGradients map[string][]float64 `json:"first_step_gradients"`
	Final          map[string][]float64 `json:"final_parameters"`
}

type recordedBatch struct {
	X, Y   []float64
	Branch bool `json:"use_branch_a"`
	Sync   bool
	Loss   float64
}

func TestPyTorchRuns(t *testing.T) {
	file, err := os.Open("testdata/training.json.gz")
	require.NoError(t, err)
	defer file.Close()
	text, err := gzip.NewReader(file)
	require.NoError(t, err)
	var recorded struct{ Runs []recordedRun }
	require.NoError(t, json.NewDecoder(text).Decode(&recorded))
	require.Len(t, recorded.Runs, 18)
	for _, run := range recorded.Runs {
		t.Run(run.Name, func(t *testing.T) { run.reproduce(t, run.ourSolver) })
		if run.Optimizer.Decay == 0 && !run.Unused {
			t.Run(run.Name+"/gorgonia's solver", func(t *testing.T) { run.reproduce(t, run.stockSolver) })
		}
	}
}

func (run recordedRun) ourSolver() G.Solver {
	o := run.Optimizer
	adam := solver.AdamConfig{LearnRate: o.LR, Betas: o.Betas, Epsilon: o.Eps, WeightDecay: o.Decay}
	switch o.Name {
	case "Adam":
		return solver.NewAdam(adam)
	case "AdamW":
		return solver.NewAdamW(adam)
	}
	return solver.NewSGD(solver.SGDConfig{LearnRate: o.LR, Momentum: o.Momentum, WeightDecay: o.Decay})
}

func (run recordedRun) stockSolver() G.Solver {
	switch o := run.Optimizer; {
	case o.Name == "Adam":
		return G.NewAdamSolver(G.WithLearnRate(o.LR), G.WithBeta1(o.Betas[0]), G.WithBeta2(o.Betas[1]), G.WithEps(o.Eps))
	case o.Momentum != 0:
		return G.NewMomentum(G.WithLearnRate(o.LR), G.WithMomentum(o.Momentum))
	}
	return G.NewVanillaSolver(G.WithLearnRate(run.Optimizer.LR))
}

func (run recordedRun) precision() (tensor.Dtype, float64) {
	switch {
	case run.Hook == "fp16_compress_hook":
		return tensor.Float32, 2e-3
	case run.DType == "float32":
		return tensor.Float32, 1e-5
	}
	return tensor.Float64, 1e-12
}

// weights returns a net of only the parameters. They are zero except on rank 0, whose values New must send.
func (run recordedRun) weights(rank int) *models.Net {
	dtype, _ := run.precision()
	net := models.New(dtype, 0)
	for _, p := range run.Parameters {
		value := models.Tensor(dtype, p.Initial, p.Shape...)
		if rank != 0 {
			value.Zero()
		}
		net.Params = append(net.Params, net.Node(p.Name, value))
	}
	return net
}

// graph builds the recorded model in net, over the tensors of params.
func (run recordedRun) graph(net *models.Net, params G.Nodes, branch bool) *models.Net {
	net.Params = nil
	dense := func(x *G.Node, at int) *G.Node {
		w, b := net.Node(params[at].Name(), params[at].Value()), net.Node(params[at+1].Name(), params[at+1].Value())
		net.Params = append(net.Params, w, b)
		return G.Must(G.BroadcastAdd(G.Must(G.Mul(x, w)), b, nil, []byte{0}))
	}
	x := net.Input("x", 4, 8)
	out := dense(G.Must(G.Tanh(dense(G.Must(G.Tanh(dense(x, 0))), 2))), 4)
	if branch {
		out = G.Must(G.Add(out, dense(x, 6)))
	}
	return net.Fit(out)
}

func (run recordedRun) reproduce(t *testing.T, newSolver func() G.Solver) {
	dtype, tolerance := run.precision()
	config := ddp.Config{BucketBytes: 600, Dynamic: run.Unused}
	if run.Hook == "fp16_compress_hook" {
		config.Hook = hooks.FP16()
	}
	if run.Join != nil && !run.Join.ByInitial {
		config.Uneven = ddp.DivideByActive
	}
	nets, graphs := make([]*models.Net, len(run.Batches)), make([][]*models.Net, len(run.Batches))
	for rank, batches := range run.Batches {
		weights := run.weights(rank)
		if !run.Unused {
			nets[rank] = run.graph(models.New(dtype, 0), weights.Params, false)
			graphs[rank] = slices.Repeat(nets[rank:rank+1], len(batches))
			continue
		}
		nets[rank] = weights
		for _, batch := range batches {
			graphs[rank] = append(graphs[rank], run.graph(models.New(dtype, 0), weights.Params, batch.Branch))
		}
	}
	train(t, nets, same(config), func(r replica) error { return run.trainRank(t, r, graphs[r.rank], newSolver()) })
	requireEqualReplicas(t, nets)
	for i, p := range run.Parameters {
		require.InDeltaSlice(t, run.Final[p.Name], nets[0].Weights()[i], tolerance, p.Name)
	}
}

func (run recordedRun) trainRank(t *testing.T, r replica, graphs []*models.Net, solver G.Solver) error {
	_, tolerance := run.precision()
	first := true
	for i, batch := range run.Batches[r.rank] {
		if err := run.pass(r, graphs[i], batch); err != nil {
			return err
		}
		assert.InDelta(t, batch.Loss, models.Floats(graphs[i].Cost.Value())[0], tolerance, "rank %d, batch %d", r.rank, i)
		if !batch.Sync {
			continue
		}
		for k, p := range r.Params {
			if want := run.FirstGradients[p.Name()]; first && assert.Equal(t, want != nil, r.Used().Contains(p)) && want != nil {
				assert.InDeltaSlice(t, want, r.Gradients()[k], tolerance, p.Name())
			}
		}
		first = false
		if err := solver.Step(G.NodesToValueGrads(r.Used())); err != nil {
			return err
		}
	}
	if run.Join == nil {
		return nil
	}
	return r.Join(r.ctx)
}

func (run recordedRun) pass(r replica, graph *models.Net, batch recordedBatch) error {
	for k, values := range [][]float64{batch.X, batch.Y} {
		in := graph.Inputs[k]
		if err := G.Let(in, models.Tensor(in.Dtype(), values, in.Shape()...)); err != nil {
			return err
		}
	}
	defer r.Reset()
	switch {
	case run.Unused:
		if err := G.NewTapeMachine(graph.Graph, G.BindDualValues(graph.Params...)).RunAll(); err != nil {
			return err
		}
		return r.Reduce(r.ctx, graph.Graph)
	case batch.Sync:
		return r.RunAll()
	}
	return r.Accumulate()
}
