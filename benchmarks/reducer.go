package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/internal/kernel"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// shapesOf returns the parameters of a model in model_shapes.json, or of one named like "100x5000": 100 of 5000 elements.
func shapesOf(name string) (params []bucket.Param, _ error) {
	var tensors, elements int
	if _, err := fmt.Sscanf(name, "%dx%d", &tensors, &elements); err == nil {
		for i := range tensors {
			params = append(params, bucket.Param{Name: strconv.Itoa(i), Shape: []int{elements}, DType: pg.Float32})
		}
		return params, nil
	}
	var file struct {
		Models []struct {
			Name       string
			Parameters []bucket.Param
		}
	}
	text, err := peerFiles.ReadFile("peers/model_shapes.json")
	if err := errors.Join(err, json.Unmarshal(text, &file)); err != nil {
		return nil, err
	}
	for _, model := range file.Models {
		if model.Name == name {
			for i := range model.Parameters {
				model.Parameters[i].DType = pg.Float32
			}
			return model.Parameters, nil
		}
	}
	return nil, fmt.Errorf("there is no model %q", name)
}

// shapes is a model that is nothing but gradients, which become ready in reverse order.
type shapes struct {
	*reducer.Reducer
	grads [][]float32
	order []int
}

func newShapes(ctx context.Context, g *pg.Group, name string, bucketBytes int) (*shapes, error) {
	params, err := shapesOf(name)
	if err != nil {
		return nil, err
	}
	s := &shapes{grads: make([][]float32, len(params))}
	for i := range slices.Backward(params) {
		s.order = append(s.order, i)
	}
	if s.Reducer, err = reducer.New(ctx, g, params, reducer.Config{BucketBytes: bucketBytes, Order: s.order}); err != nil {
		return nil, err
	}
	for i := range params {
		if s.grads[i], err = pg.View[float32](s.Grad(i)); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

// step adds each of fresh, unless that is nil, to its gradient as a backward pass would, and reduces them.
func (s *shapes) step(ctx context.Context, fresh [][]float32) error {
	pass, err := s.Begin(ctx, reducer.Batch{})
	if err != nil {
		return err
	}
	for _, i := range s.order {
		if fresh != nil {
			kernel.Add(s.grads[i], fresh[i])
		}
		if pass.Ready(i) != nil {
			break // Finish returns the error
		}
	}
	_, err = pass.Finish()
	return err
}

// timeShapes follows the reducer function of peers/pytorch.py.
func timeShapes(ctx context.Context, g *pg.Group, name string, bucketBytes int) (milliseconds float64, _ error) {
	s, err := newShapes(ctx, g, name, bucketBytes)
	if err != nil {
		return 0, err
	}
	defer s.Close()
	fresh := make([][]float32, len(s.grads))
	for i, grad := range s.grads {
		fresh[i] = slices.Repeat([]float32{float32(g.Rank())}, len(grad))
	}
	seconds, err := medianSeconds(8, warmUp, func() error {
		for _, grad := range s.grads {
			clear(grad)
		}
		return g.Barrier(ctx)
	}, func() error { return s.step(ctx, fresh) })
	for i, grad := range s.grads {
		if err == nil && slices.ContainsFunc(grad, func(x float32) bool { return x != float32(g.Size()-1)/2 }) {
			err = fmt.Errorf("gradient %d of %s is wrong", i, name)
		}
	}
	return seconds * 1e3, err
}

// reducerWorker's arguments are models.
func reducerWorker(ctx context.Context, g *pg.Group, models []string) error {
	for _, name := range models {
		milliseconds, err := timeShapes(ctx, g, name, 0)
		if err != nil {
			return err
		}
		report(g, name, milliseconds)
	}
	return nil
}

// sweepWorker's arguments are a model and bucket sizes.
func sweepWorker(ctx context.Context, g *pg.Group, args []string) error {
	for _, size := range args[1:] {
		bytes, err := strconv.Atoi(size)
		if err != nil {
			return err
		}
		milliseconds, err := timeShapes(ctx, g, args[0], bytes)
		if err != nil {
			return err
		}
		report(g, size, milliseconds)
	}
	return nil
}
