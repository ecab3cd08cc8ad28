package main

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"

	"github.com/lockstep-go/lockstep/pg"
)

// The cases of the memory suite.
const (
	beyondGradients = "MiB_beyond_the_gradients"
	growth          = "MiB_of_growth_from_the_first_fifth_of_5,000_steps_to_the_last"
)

// memoryWorker's arguments are a model and a number of steps.
func memoryWorker(ctx context.Context, g *pg.Group, args []string) error {
	steps, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	s, err := newShapes(ctx, g, args[0], 0)
	if err != nil {
		return err
	}
	defer s.Close()
	gradients := 0.0
	for _, grad := range s.grads {
		clear(grad) // touches the pages
		gradients += float64(4*len(grad)) / mib
	}
	var (
		before, after runtime.MemStats
		peaks         [5]float64 // in each fifth of the run, since the heap rises and falls
	)
	runtime.ReadMemStats(&before)
	for step := range steps {
		if err := s.step(ctx, nil); err != nil {
			return err
		}
		if step%50 == 0 {
			now, err := meanResidentMiB(ctx, g)
			if err != nil {
				return err
			}
			fifth := step * len(peaks) / steps
			peaks[fifth] = max(peaks[fifth], now)
		}
	}
	runtime.ReadMemStats(&after)
	report(g, "MiB_of_gradients", gradients)
	report(g, beyondGradients, max(peaks[0], peaks[1], peaks[2], peaks[3], peaks[4])-gradients)
	report(g, growth, peaks[4]-peaks[0])
	report(g, "KiB_allocated_a_step", float64(after.TotalAlloc-before.TotalAlloc)/kib/float64(steps))
	return nil
}

// meanResidentMiB averages the ranks' proportional set sizes, in which a shared page counts once in all.
func meanResidentMiB(ctx context.Context, g *pg.Group) (float64, error) {
	text, err := os.ReadFile("/proc/self/smaps_rollup")
	if err != nil {
		return 0, err
	}
	size := []float64{0}
	if _, err := fmt.Sscanf(string(regexp.MustCompile(`Pss: +\d+`).Find(text)), "Pss: %f", &size[0]); err != nil {
		return 0, fmt.Errorf("reading the set size: %w", err)
	}
	err = g.AllReduce(ctx, pg.Of(size), pg.Avg)
	return size[0] / kib, err
}
