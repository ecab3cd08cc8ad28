package pg_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/store"
)

func gatherInts(ctx context.Context, g *pg.Group, own int) ([]int, error) {
	all := make([]int, g.Size())
	return all, g.AllGather(ctx, pg.Of(all), pg.Of([]int{own}))
}

func TestSubgroupFailsWithItsParent(t *testing.T) {
	onEachBackend(t, 3, func(ctx context.Context, t *testing.T, g *pg.Group) error {
		sub, err := g.Subgroup(ctx, "ends", []int{2, 0})
		if err != nil || sub == nil {
			return err
		}
		defer sub.Close()
		all, err := gatherInts(ctx, sub, g.Rank())
		assert.Equal(t, []int{2, 0}, all)
		assert.Equal(t, []int{2, 0}, sub.ParentRanks())
		if g.Rank() == 0 {
			g.Abort(errors.New("no more data"))
			assert.Eventually(t, func() bool { return sub.Err() != nil }, time.Minute, time.Millisecond)
		}
		failure := sub.Barrier(ctx)
		assert.ErrorContains(t, failure, `in group "ends"`)
		assert.ErrorContains(t, failure, "no more data")
		return err
	})
}

func TestMergeKeepsEachGroupTogether(t *testing.T) {
	meeting := store.NewMemory()
	var jobs sync.WaitGroup
	for _, size := range []int{2, 3} {
		jobs.Go(func() {
			errs := pgtest.Errors(t.Context(), pg.Config{Size: size}, func(ctx context.Context, g *pg.Group) error {
				merged, err := g.Merge(ctx, pg.Config{Store: meeting, Size: 5, Name: "both"})
				if err != nil {
					return err
				}
				all, err := gatherInts(ctx, merged, 10*size+g.Rank())
				assert.Contains(t, [][]int{{20, 21, 30, 31, 32}, {30, 31, 32, 20, 21}}, all)
				return errors.Join(err, merged.Close())
			})
			assert.NoError(t, errors.Join(errs...))
		})
	}
	jobs.Wait()
}

func TestShrinkLeavesOutTheCulpritAndTheDeparted(t *testing.T) {
	for _, backend := range backends() {
		var closes atomic.Int64
		c := pg.Config{Size: 5, Backend: backend, OnClose: func(error) error { closes.Add(1); return nil }}
		var healthy sync.WaitGroup
		healthy.Add(c.Size)
		errs := pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
			_, err := g.Shrink(ctx)
			assert.ErrorIs(t, err, pg.ErrInvalid)
			healthy.Done()
			if healthy.Wait(); g.Rank() == 0 {
				g.Abort(errors.New("out of memory"))
			}
			assert.ErrorIs(t, g.Barrier(ctx), pg.ErrAborted)
			if g.Rank() == 3 {
				return nil
			}
			smaller, err := g.Shrink(ctx)
			if g.Rank() == 0 {
				assert.ErrorContains(t, err, "rank 0 is not among the survivors")
				return nil
			}
			if err != nil {
				return err
			}
			assert.NoError(t, g.Close())
			all, err := gatherInts(ctx, smaller, g.Rank())
			assert.Equal(t, []int{1, 2, 4}, all)
			assert.Equal(t, all, smaller.ParentRanks())
			return errors.Join(err, smaller.Close())
		})
		require.NoError(t, errors.Join(errs...))
		assert.EqualValues(t, c.Size, closes.Load(), "once on each rank")
	}
}
