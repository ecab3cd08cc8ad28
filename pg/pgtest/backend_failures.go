package pgtest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
)

// culprit is the rank that misbehaves, in a group of four.
const culprit = 2

func floats(n int) pg.Buffer { return pg.Of(make([]float32, n)) }

// outcome is what the ranks of a failing group got.
type outcome struct {
	errs []error
	isGo bool
}

// fail runs a group of four in which one rank does something else, and keeps each rank in it until all have returned.
func fail(t *testing.T, c pg.Config, others, odd func(context.Context, *pg.Group) error) outcome {
	c.Size = 4
	o := outcome{errs: make([]error, c.Size)}
	var (
		ready, returned sync.WaitGroup
		monitors        = make([]bool, c.Size)
	)
	ready.Add(c.Size)
	returned.Add(c.Size)
	mustPass(t, Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
		monitors[g.Rank()] = checker{Group: g}.isGo()
		err := g.Barrier(ctx)
		ready.Done()
		ready.Wait()
		if err == nil && !monitors[g.Rank()] {
			err = g.SetTimeout(3 * time.Second) // it has no other way to learn of a peer's failure
		}
		call := others
		if g.Rank() == culprit {
			call = odd
		}
		if err == nil {
			o.errs[g.Rank()] = call(ctx, g)
		}
		returned.Done()
		returned.Wait()
		return err
	}))
	o.isGo = monitors[0]
	return o
}

// blames checks that all the others failed and, on a Go backend, that they give the class and name the culprit.
func (o outcome) blames(t *testing.T, class error) {
	t.Helper()
	for rank, err := range o.errs {
		if rank == culprit {
			continue
		}
		failure, ok := errors.AsType[*pg.Error](err)
		require.True(t, ok, "rank %d got %v", rank, err)
		if o.isGo {
			assert.ErrorIs(t, err, class, "rank %d", rank)
			assert.ErrorContains(t, err, "rank 2", "rank %d", rank)
			assert.Equal(t, []int{culprit}, failure.Ranks, "rank %d: %v", rank, err)
		}
	}
}

func sum(ctx context.Context, g *pg.Group) error { return g.AllReduce(ctx, floats(8), pg.Sum) }

func testMismatches(t *testing.T, c pg.Config) {
	odd := map[string][]pg.Op{
		"kind":      {pg.BroadcastOp(floats(8), 0)},
		"barrier":   {pg.BarrierOp()},
		"type":      {pg.AllReduceOp(pg.Of(make([]int32, 8)), pg.Sum)},
		"reduction": {pg.AllReduceOp(floats(8), pg.Max)},
		"count":     {pg.AllReduceOp(floats(9), pg.Sum)},
		"empty":     {pg.AllReduceOp(floats(0), pg.Sum)},
		"large":     {pg.AllReduceOp(floats(1<<21), pg.Sum)},
		"coalesced": {pg.AllReduceOp(floats(8), pg.Sum), pg.AllReduceOp(floats(8), pg.Sum)},
	}
	for name, ops := range odd {
		t.Run(name, func(t *testing.T) {
			o := fail(t, c, sum, func(ctx context.Context, g *pg.Group) error { return g.Do(ctx, ops...) })
			o.isGo = true // c has the calls compared either way
			o.blames(t, pg.ErrMismatch)
			assert.ErrorIs(t, o.errs[culprit], pg.ErrMismatch)
			assert.ErrorContains(t, o.errs[culprit], "allreduce float32[8] sum")
			assert.ErrorContains(t, o.errs[0], ops[0].String())
		})
	}
	t.Run("root that only sends", func(t *testing.T) {
		from := func(root int) func(context.Context, *pg.Group) error {
			return func(ctx context.Context, g *pg.Group) error { return g.Broadcast(ctx, floats(8), root) }
		}
		for _, err := range fail(t, c, from(0), from(culprit)).errs {
			assert.ErrorIs(t, err, pg.ErrMismatch)
		}
	})
	t.Run("refused call", func(t *testing.T) {
		o := fail(t, c, sum, func(ctx context.Context, g *pg.Group) error {
			assert.ErrorIs(t, g.AllReduce(ctx, floats(8), pg.BitOr), pg.ErrInvalid)
			return sum(ctx, g)
		})
		o.blames(t, pg.ErrMismatch)
		assert.ErrorIs(t, o.errs[culprit], pg.ErrMismatch)
	})
	t.Run("splits", func(t *testing.T) {
		expecting := func(last int) func(context.Context, *pg.Group) error {
			return func(ctx context.Context, g *pg.Group) error {
				return g.AllToAll(ctx, floats(3+last), floats(4), []int{1, 1, 1, last}, []int{1, 1, 1, 1})
			}
		}
		o := fail(t, c, expecting(1), expecting(2))
		assert.ErrorContains(t, o.errs[culprit], "rank 3 sends 1 elements to rank 2, which expects 2")
		assert.NotContains(t, o.errs, error(nil))
	})
}

func testFailures(t *testing.T, c pg.Config) {
	t.Run("absent", func(t *testing.T) {
		o := fail(t, c, func(ctx context.Context, g *pg.Group) error {
			return errors.Join(g.SetTimeout(1500*time.Millisecond), sum(ctx, g))
		}, func(context.Context, *pg.Group) error { return nil })
		o.blames(t, pg.ErrTimeout)
		assert.True(t, slices.ContainsFunc(o.errs, func(err error) bool { return errors.Is(err, pg.ErrTimeout) }), "%v", o.errs)
	})
	t.Run("abort", func(t *testing.T) {
		o := fail(t, c, sum, func(ctx context.Context, g *pg.Group) error {
			g.Abort(errors.New("the disk is full"))
			return sum(ctx, g)
		})
		o.blames(t, pg.ErrAborted)
		assert.ErrorIs(t, o.errs[culprit], pg.ErrAborted)
		if o.isGo {
			assert.ErrorContains(t, o.errs[0], "the disk is full")
		}
	})
	t.Run("abort heard outside the backend", func(t *testing.T) {
		fail(t, c, func(ctx context.Context, g *pg.Group) error {
			if _, tells := g.Backends()[0].(interface{ Failure() *pg.Error }); tells {
				defer g.Reserve("held").Release()
			}
			return sum(ctx, g)
		}, func(_ context.Context, g *pg.Group) error {
			g.Abort(errors.New("the disk is full"))
			return nil
		}).blames(t, pg.ErrAborted)
	})
	t.Run("closed early", func(t *testing.T) {
		fail(t, c, sum, func(_ context.Context, g *pg.Group) error { return g.Close() }).blames(t, pg.ErrPeerLost)
	})
	// In these the others stay away until the culprit has given up, so that its call is certain to be waiting.
	for name, giveUp := range map[string]func(*pg.Group, context.CancelFunc){
		"cancelled in a call": func(_ *pg.Group, cancel context.CancelFunc) { cancel() },
		"closed in a call":    func(g *pg.Group, _ context.CancelFunc) { assert.NoError(t, g.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			gone := make(chan struct{})
			o := fail(t, c, func(ctx context.Context, g *pg.Group) error {
				<-gone
				if err := sum(ctx, g); err != nil { // it may complete from what the culprit left
					return err
				}
				return sum(ctx, g)
			}, func(ctx context.Context, g *pg.Group) error {
				defer close(gone)
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				work := g.Start(ctx, pg.AllReduceOp(floats(8), pg.Sum))
				time.Sleep(20 * time.Millisecond)
				giveUp(g, cancel)
				return work.Wait()
			})
			o.blames(t, pg.ErrAborted)
			assert.ErrorIs(t, o.errs[culprit], pg.ErrAborted)
		})
	}
}
