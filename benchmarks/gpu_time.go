package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"gonum.org/v1/gonum/blas"
	G "gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/internal/cuda"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/nccl"
)

// gpuTimeWorker follows gpu/pytorch.py. Its arguments are the number of timed runs, the width of the matrices and of
// the perceptron, and then the bytes of each allreduce. Every figure is in microseconds.
func gpuTimeWorker(ctx context.Context, g *pg.Group, args []string) error {
	if len(args) < 2 {
		return errors.New("gpu-time needs a number of runs and a width")
	}
	numbers := make([]int, len(args))
	for i, arg := range args {
		if numbers[i], _ = strconv.Atoi(arg); numbers[i] < 1 {
			return fmt.Errorf("%q is not a positive number", arg)
		}
	}
	gpu, err := nccl.GPUOf(g)
	if err != nil {
		return err
	}
	r, runs, width := onGPU{g, gpu}, warmUp+numbers[0], numbers[1]
	for _, bytes := range numbers[2:] {
		if err := r.timeAllReduces(ctx, runs, bytes); err != nil {
			return err
		}
	}
	if err := r.timeProduct(ctx, runs, width); err != nil {
		return err
	}
	return r.timeTraining(ctx, runs, width)
}

func (r onGPU) timeAllReduces(ctx context.Context, runs, bytes int) (err error) {
	device, deviceErr := r.gpu.Alloc(pg.Float32, bytes/4)
	pinned, pinnedErr := r.Alloc(ctx, pg.Float32, bytes/4)
	defer func() { err = errors.Join(err, device.Free(), pinned.Free()) }()
	if err := errors.Join(deviceErr, pinnedErr); err != nil {
		return err
	}
	ones, sums := slices.Repeat([]float32{1}, bytes/4), make([]float32, bytes/4)
	for i, b := range []pg.Buffer{device, pinned} {
		seconds, err := medianSeconds(runs, warmUp, func() error {
			return errors.Join(r.gpu.Copy(b, pg.Of(ones)), r.Barrier(ctx))
		}, func() error { return r.AllReduce(ctx, b, pg.Sum) })
		if err := errors.Join(err, r.gpu.Copy(pg.Of(sums), b), allEqual(sums, float32(r.Size()))); err != nil {
			return err
		}
		report(r.Group, fmt.Sprintf("allreduce-%s-%d", []string{"device", "pinned"}[i], bytes), seconds*1e6)
	}
	return nil
}

func (r onGPU) timeProduct(ctx context.Context, runs, side int) error {
	if _, err := useCUDA(r.Group, 1); err != nil {
		return err
	}
	ones, product := slices.Repeat([]float32{1}, side*side), make([]float32, side*side)
	seconds, err := medianSeconds(runs, warmUp, func() error { return r.Barrier(ctx) }, func() error {
		G.WhichBLAS().Sgemm(blas.NoTrans, blas.NoTrans, side, side, side, 1, ones, side, ones, side, 0, product, side)
		return r.Err()
	})
	if err := errors.Join(err, allEqual(product, float32(side))); err != nil {
		return err
	}
	report(r.Group, fmt.Sprint("product-from-host-", side), seconds*1e6)
	return nil
}

func (r onGPU) timeTraining(ctx context.Context, runs, width int) error {
	const batch = 64
	name, err := useCUDA(r.Group, 0)
	if err != nil {
		return err
	}
	if r.Rank() == 0 {
		fmt.Fprintln(os.Stderr, name)
	}
	m, err := newMLP(batch, 784, width, width, 10)
	if err != nil {
		return err
	}
	vm, err := ddp.New(ctx, r.Group, m.params, ddp.Config{})
	if err != nil {
		return err
	}
	t := &trainer{mlp: m, vm: vm, solver: newAdam()}
	if err := errors.Join(takeTurns(ctx, r.Group, []*trainer{t}, 1, runs, warmUp), r.Err()); err != nil {
		return err
	}
	report(r.Group, fmt.Sprint("training-step-", width), t.medians[0]*1e6)
	return nil
}

// gpuDescribeWorker prints the number of GPUs, and what the figures depend on.
func gpuDescribeWorker(context.Context, *pg.Group, []string) error {
	version, err := nccl.Connector{}.Version()
	if err != nil {
		return err
	}
	driver, err := cuda.Open()
	if err != nil {
		return err
	}
	names, err := driver.Names()
	if err != nil {
		return err
	}
	newest, err := driver.Version()
	fmt.Printf("GPUs: %d of %s; %s; CUDA %s\n", len(names), names[0], version, newest)
	return err
}
