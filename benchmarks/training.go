package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/blas"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/pg"
)

// mlp is a ReLU network with a cross-entropy loss, fed random data.
type mlp struct {
	graph          *G.ExprGraph
	params         G.Nodes
	loss           G.Value
	images, labels []float32
	classes        int
}

func newMLP(batch int, widths ...int) (*mlp, error) {
	m := &mlp{graph: G.NewGraph(), classes: widths[len(widths)-1]}
	m.images, m.labels = make([]float32, batch*widths[0]), make([]float32, batch*m.classes)
	matrix := func(name string, rows, columns int, fill G.NodeConsOpt) *G.Node {
		return G.NewMatrix(m.graph, tensor.Float32, G.WithName(name), G.WithShape(rows, columns), fill)
	}
	input := func(name string, data []float32) *G.Node {
		return matrix(name, batch, len(data)/batch, G.WithValue(tensor.New(tensor.WithShape(batch, len(data)/batch), tensor.WithBacking(data))))
	}
	h := input("images", m.images)
	for layer, width := range widths[1:] {
		if layer > 0 {
			h = G.Must(G.Rectify(h))
		}
		w := matrix(fmt.Sprint("w", layer), widths[layer], width, G.WithInit(G.GlorotU(1)))
		b := matrix(fmt.Sprint("b", layer), 1, width, G.WithInit(G.Zeroes()))
		h, m.params = G.Must(G.BroadcastAdd(G.Must(G.Mul(h, w)), b, nil, []byte{0})), append(m.params, w, b)
	}
	likelihood := G.Must(G.HadamardProd(G.Must(G.LogSoftMax(h)), input("labels", m.labels)))
	cost := G.Must(G.Neg(G.Must(G.Mean(G.Must(G.Sum(likelihood, 1))))))
	G.Read(cost, &m.loss)
	_, err := G.Grad(cost, m.params...)
	return m, err
}

func (m *mlp) nextBatch() error {
	for i := range m.images {
		m.images[i] = rand.Float32()
	}
	clear(m.labels)
	for row := range slices.Chunk(m.labels, m.classes) {
		row[rand.IntN(m.classes)] = 1
	}
	return nil
}

// timeSteps returns the median time of a step, and closes vm. The drift guard checks that the replicas stay equal.
func (m *mlp) timeSteps(vm G.VM, s G.Solver, steps, skipped int) (seconds float64, _ error) {
	grads := G.NodesToValueGrads(m.params)
	seconds, err := medianSeconds(steps, skipped, m.nextBatch, func() error {
		defer vm.Reset()
		if err := vm.RunAll(); err != nil {
			return err
		}
		return s.Step(grads)
	})
	if err == nil {
		if loss := float64(m.loss.Data().(float32)); math.IsNaN(loss) || math.IsInf(loss, 0) {
			err = fmt.Errorf("the loss is %v", loss)
		}
	}
	return seconds, errors.Join(err, vm.Close())
}

// trainingWorker follows the training function of peers/pytorch.py. Its arguments are any of "stock" (gorgonia's own
// machine), "blas", "fused" (our Adam) and "apart" (each rank in a group of its own).
func trainingWorker(ctx context.Context, g *pg.Group, args []string) error {
	const batch = 64
	m, err := newMLP(batch, 784, 1024, 1024, 10)
	if err == nil && slices.Contains(args, "blas") {
		_, err = blas.UseNative()
	}
	team := g
	if err == nil && slices.Contains(args, "apart") {
		if team, err = g.Split(ctx, "apart", g.Rank(), 0); err == nil {
			defer team.Close()
		}
	}
	if err != nil {
		return err
	}
	var (
		vm    G.VM
		s     G.Solver = G.NewAdamSolver()
		steps          = 30
	)
	if slices.Contains(args, "fused") {
		s, steps = solver.NewAdam(solver.AdamConfig{LearnRate: 1e-3}), 120
	}
	if slices.Contains(args, "stock") {
		vm = G.NewTapeMachine(m.graph, G.BindDualValues(m.params...))
	} else if vm, err = ddp.New(ctx, team, m.params, ddp.Config{}); err != nil {
		return err
	}
	seconds, err := m.timeSteps(vm, s, steps, steps/6)
	rate := []float64{batch / seconds}
	if err == nil {
		err = g.AllReduce(ctx, pg.Of(rate), pg.Sum)
	}
	report(g, "mlp", rate[0])
	return err
}

// The deep MLP has many equal layers, so that its gradients become ready at a steady pace.
const deepLayers, deepWidth, deepBatch = 12, 512, 256

// deepWorker times the deep MLP. Each argument is a case: a hook, a bucket size, "one_bucket", or "backward",
// which gives the time of the backward pass alone.
func deepWorker(ctx context.Context, g *pg.Group, cases []string) error {
	if _, err := blas.UseNative(); err != nil {
		return err
	}
	configs := map[string]ddp.Config{
		"allreduce": {}, "fp16": {Hook: hooks.FP16()}, "bf16": {Hook: hooks.BF16()}, "powersgd": {Hook: hooks.PowerSGD(hooks.PowerSGDConfig{})},
		"no-op": {Hook: hooks.NoOp()}, "backward": {Hook: hooks.NoOp()}, "one_bucket": {BucketBytes: 1 << 30, FirstBucketBytes: 1 << 30},
	}
	for _, name := range cases {
		c := configs[name]
		if bytes, err := strconv.Atoi(name); err == nil {
			c.BucketBytes = bytes
		}
		m, err := newMLP(deepBatch, append(slices.Repeat([]int{deepWidth}, deepLayers+1), 10)...)
		if err != nil {
			return err
		}
		vm, err := ddp.New(ctx, g, m.params, c)
		if err != nil {
			return err
		}
		seconds, err := m.timeSteps(vm, solver.NewAdam(solver.AdamConfig{LearnRate: 1e-4}), 9, 2)
		if err != nil {
			return err
		}
		if name == "backward" {
			seconds = vm.Recorder().Stats().Backward.P50.Seconds()
		}
		report(g, name, seconds*1e3)
	}
	return nil
}
