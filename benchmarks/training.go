package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/blas"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/pg"
)

const referenceBatch = 64

func newReferenceMLP() (*mlp, error) { return newMLP(referenceBatch, 784, 1024, 1024, 10) }

func newAdam() G.Solver { return solver.NewAdam(solver.AdamConfig{LearnRate: 1e-3}) }

// reportRate prints the samples a second of all ranks together.
func reportRate(ctx context.Context, g *pg.Group, name string, t *trainer) error {
	if loss := t.loss.Data().(float32); loss > learntLoss {
		return fmt.Errorf("the model has not learnt: its loss is %v", loss)
	}
	rate := []float64{referenceBatch / median(t.medians)}
	err := g.AllReduce(ctx, pg.Of(rate), pg.Sum)
	report(g, name, rate[0])
	return err
}

// trainingWorker follows the training function of peers/pytorch.py. Its arguments are any of "stock" (gorgonia's own
// machine), "blas" and "fused" (our Adam).
func trainingWorker(ctx context.Context, g *pg.Group, args []string) error {
	m, err := newReferenceMLP()
	if err == nil && slices.Contains(args, "blas") {
		_, err = blas.UseNative()
	}
	if err != nil {
		return err
	}
	t, steps := &trainer{mlp: m, solver: G.NewAdamSolver()}, 18
	if slices.Contains(args, "fused") {
		t.solver, steps = newAdam(), 120
	}
	if slices.Contains(args, "stock") {
		t.vm = G.NewTapeMachine(m.graph, G.BindDualValues(m.params...))
	} else if t.vm, err = ddp.New(ctx, g, m.params, ddp.Config{}); err != nil {
		return err
	}
	if err := takeTurns(ctx, g, []*trainer{t}, 1, steps, steps/6); err != nil {
		return err
	}
	return reportRate(ctx, g, "mlp", t)
}

// replicasWorker times the reference MLP on the whole group, and with each rank in a group of its own.
func replicasWorker(ctx context.Context, g *pg.Group, _ []string) error {
	if _, err := blas.UseNative(); err != nil {
		return err
	}
	alone, err := g.Split(ctx, apart, g.Rank(), 0)
	if err != nil {
		return err
	}
	defer alone.Close()
	var trainers []*trainer
	for _, team := range []*pg.Group{g, alone} {
		t := &trainer{solver: newAdam()}
		if t.mlp, err = newReferenceMLP(); err == nil {
			t.vm, err = ddp.New(ctx, team, t.params, ddp.Config{})
		}
		if err != nil {
			return err
		}
		trainers = append(trainers, t)
	}
	if err := takeTurns(ctx, g, trainers, 15, 11, 2); err != nil {
		return err
	}
	if err := reportRate(ctx, g, together, trainers[0]); err != nil {
		return err
	}
	return reportRate(ctx, g, apart, trainers[1])
}

// The deep MLP has many equal layers, so that its gradients become ready at a steady pace.
const deepLayers, deepWidth, deepBatch = 12, 512, 256

// deepWorker times the deep MLP. Each argument is a case: a hook, a bucket size or "one_bucket".
// The cases that show the overlap also print the backward pass and the wait that follows it.
func deepWorker(ctx context.Context, g *pg.Group, cases []string) error {
	if _, err := blas.UseNative(); err != nil {
		return err
	}
	configs := map[string]ddp.Config{
		"allreduce": {}, "fp16": {Hook: hooks.FP16()}, "bf16": {Hook: hooks.BF16()}, "powersgd": {Hook: hooks.PowerSGD(hooks.PowerSGDConfig{})},
		"no-op": {Hook: hooks.NoOp()}, "one_bucket": {BucketBytes: 1 << 30, FirstBucketBytes: 1 << 30},
	}
	var trainers []*trainer
	for _, name := range cases {
		c := configs[name]
		if bytes, err := strconv.Atoi(name); err == nil {
			c.BucketBytes = bytes
		}
		c.Profile.SampleRate = 1
		m, err := newMLP(deepBatch, append(slices.Repeat([]int{deepWidth}, deepLayers+1), 10)...)
		if err != nil {
			return err
		}
		vm, err := ddp.New(ctx, g, m.params, c)
		if err != nil {
			return err
		}
		trainers = append(trainers, &trainer{mlp: m, vm: vm, solver: solver.NewAdam(solver.AdamConfig{LearnRate: 1e-4})})
	}
	if err := takeTurns(ctx, g, trainers, warmUp+7, 1, 0); err != nil {
		return err
	}
	for i, t := range trainers {
		report(g, cases[i], median(t.medians[warmUp:])*1e3)
		if slices.Contains([]string{"no-op", "one_bucket", "allreduce"}, cases[i]) {
			stats := t.vm.(*ddp.Model).Recorder().Stats()
			report(g, cases[i]+":_backward_pass", stats.Backward.P50.Seconds()*1e3)
			report(g, cases[i]+":_wait_after_it", stats.Exposed.P50.Seconds()*1e3)
		}
	}
	return nil
}
