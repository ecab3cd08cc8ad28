package store_test

import (
	"context"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg/store"
)

func control(t *testing.T, s store.Store, rank, size int) *store.Control {
	c, err := store.NewControl(s, rank, size)
	require.NoError(t, err)
	return c
}

func TestControlCollectives(t *testing.T) {
	for name, open := range kinds {
		t.Run(name, func(t *testing.T) {
			first, second := open(t)
			var ranks sync.WaitGroup
			for rank, s := range []store.Store{first, second, first} {
				c := control(t, s, rank, 3)
				ranks.Go(func() { everyControlCollective(t, c, rank) })
			}
			ranks.Wait()
		})
	}
}

func everyControlCollective(t *testing.T, c *store.Control, rank int) {
	ctx, own, all := t.Context(), []byte(strconv.Itoa(rank)), []string{"0", "1", "2"}
	assert.NoError(t, c.Barrier(ctx, "barrier"))
	assert.ErrorContains(t, c.Barrier(ctx, "barrier"), "used before")

	sum, err := c.Sum(ctx, "sum", int64(10*rank-1))
	assert.NoError(t, err)
	assert.EqualValues(t, 27, sum)

	value, err := c.Broadcast(ctx, "broadcast", own, 2)
	assert.NoError(t, err)
	assert.Equal(t, "2", string(value))

	values, err := c.Gather(ctx, "gather", own, 1)
	assert.NoError(t, err)
	assert.Equal(t, map[int][]string{1: all}[rank], texts(values))

	value, err = c.Scatter(ctx, "scatter", values, 1)
	assert.NoError(t, err)
	assert.Equal(t, own, value)

	values, err = c.AllGather(ctx, "allgather", own)
	assert.NoError(t, err)
	assert.Equal(t, all, texts(values))
}

// impatient is a store whose caller gives up as soon as it would have to wait.
type impatient struct {
	store.Store
	cancel context.CancelFunc
}

func (s impatient) Wait(ctx context.Context, keys ...string) error {
	s.cancel()
	return s.Store.Wait(ctx, keys...)
}

func (s impatient) MultiGet(ctx context.Context, keys ...string) ([][]byte, error) {
	s.cancel()
	return s.Store.MultiGet(ctx, keys...)
}

func TestControlNamesTheMissingRanks(t *testing.T) {
	s, _ := kinds["tcp"](t)
	for name, call := range map[string]func(context.Context, *store.Control) error{
		"barrier": func(ctx context.Context, c *store.Control) error { return c.Barrier(ctx, "barrier") },
		"allgather": func(ctx context.Context, c *store.Control) error {
			_, err := c.AllGather(ctx, "allgather", nil)
			return err
		},
	} {
		var err error
		for _, rank := range []int{0, 2, 3} {
			ctx, cancel := context.WithCancel(t.Context())
			err = call(ctx, control(t, impatient{s, cancel}, rank, 5))
			cancel()
		}
		require.ErrorIs(t, err, context.Canceled, name)
		require.ErrorContains(t, err, "missing rank 1 and rank 4:", name)
	}

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := control(t, s, 0, 5).Broadcast(ended, "broadcast", nil, 3)
	var missing *store.MissingError
	require.ErrorAs(t, err, &missing)
	require.Equal(t, []int{3}, missing.Ranks)
}

func TestControlRefusesBadArguments(t *testing.T) {
	s := store.NewMemory()
	_, err := store.NewControl(s, 2, 2)
	require.ErrorContains(t, err, "no rank 2")
	_, err = control(t, s, 0, 2).Gather(t.Context(), "gather", nil, 2)
	require.ErrorContains(t, err, "root 2")
	_, err = control(t, s, 0, 2).Scatter(t.Context(), "scatter", make([][]byte, 3), 0)
	require.ErrorContains(t, err, "3 values to 2 ranks")
	require.NoError(t, control(t, s, 0, 1).Barrier(t.Context(), "once"))
	require.ErrorContains(t, control(t, s, 0, 1).Barrier(t.Context(), "once"), "used before")
}
