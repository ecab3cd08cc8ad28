package pg_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

// busyRound makes calls of every shape, some in flight together. Whatever succeeds must be right.
func busyRound(ctx context.Context, t *testing.T, g *pg.Group, round int) error {
	const n = 3000
	shared, err := g.Alloc(ctx, pg.Float32, n)
	if err != nil {
		return err
	}
	defer func() { assert.NoError(t, shared.Free()) }()
	inPlace, _ := pg.View[float32](shared)
	staged := make([]float32, n)
	inPlace[0], inPlace[n-1], staged[0], staged[n-1] = 1, float32(round), 1, float32(round)
	turn := g.Reserve("first")
	behind := g.Start(ctx, pg.AllReduceOp(pg.Of(staged), pg.Sum))
	ring := g.Start(ctx, pg.SendOp(floats(n), (g.Rank()+1)%g.Size(), 0), pg.RecvOp(floats(n), (g.Rank()+g.Size()-1)%g.Size(), 0))
	err = turn.Group().AllReduce(ctx, shared, pg.Sum)
	turn.Release()
	want := []float32{float32(g.Size()), float32(g.Size() * round)}
	if err == nil {
		assert.Equal(t, want, []float32{inPlace[0], inPlace[n-1]})
	}
	if behind.Wait() == nil {
		assert.Equal(t, want, []float32{staged[0], staged[n-1]})
	}
	return errors.Join(err, behind.Wait(), ring.Wait())
}

func TestRankThatStopsAtARandomMomentIsNamed(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, backend := range backends() {
		for trial := range 15 {
			culprit, delay := random.IntN(3), time.Duration(random.IntN(5000))*time.Microsecond
			var joined sync.WaitGroup
			joined.Add(3)
			errs := pgtest.Errors(t.Context(), pg.Config{Size: 3, Backend: backend}, func(ctx context.Context, g *pg.Group) error {
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				var saboteur sync.WaitGroup
				defer saboteur.Wait()
				joined.Done()
				if joined.Wait(); g.Rank() == culprit {
					saboteur.Go(func() {
						time.Sleep(delay)
						[]func(){cancel, func() { g.Abort(nil) }, func() { assert.NoError(t, g.Close()) }}[trial%3]()
					})
				}
				for round := 0; ; round++ {
					if err := busyRound(ctx, t, g, round); err != nil {
						return err
					}
				}
			})
			for rank, err := range errs {
				if failure, ok := errors.AsType[*pg.Error](err); assert.True(t, ok, err) && rank != culprit {
					assert.NotErrorIs(t, err, pg.ErrTimeout)
					assert.Equal(t, []int{culprit}, failure.Ranks, "%s, trial %d: %v", backend.Name(), trial, err)
				}
			}
		}
	}
}
