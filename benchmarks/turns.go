package main

import (
	"context"
	"errors"
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/pg"
)

// A trainer is a model with its machine and solver. The drift guard checks that its replicas stay equal.
type trainer struct {
	*mlp
	vm      G.VM
	solver  G.Solver
	medians []float64 // of a step's seconds, for each turn
}

// takeTurn times some steps, and leaves out the first few.
func (t *trainer) takeTurn(steps, skipped int) error {
	grads := G.NodesToValueGrads(t.params)
	seconds, err := medianSeconds(steps, skipped, t.nextBatch, func() error {
		defer t.vm.Reset()
		if err := t.vm.RunAll(); err != nil {
			return err
		}
		return t.solver.Step(grads)
	})
	if err != nil {
		return err
	}
	if loss := float64(t.loss.Data().(float32)); math.IsNaN(loss) || math.IsInf(loss, 0) {
		return fmt.Errorf("the loss is %v", loss)
	}
	t.medians = append(t.medians, seconds)
	return nil
}

// takeTurns alternates between the trainers quickly, so that even short swings in the machine's speed fall on all
// alike, and then closes them.
func takeTurns(ctx context.Context, g *pg.Group, trainers []*trainer, turns, steps, skipped int) (err error) {
	for turn := 0; turn < turns*len(trainers) && err == nil; turn++ {
		if err = g.Barrier(ctx); err == nil {
			err = trainers[turn%len(trainers)].takeTurn(steps, skipped)
		}
	}
	for _, t := range trainers {
		err = errors.Join(err, t.vm.Close())
	}
	return err
}
