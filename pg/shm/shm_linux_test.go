package shm_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/shm"
	"github.com/lockstep-go/lockstep/pg/store"
)

func TestConformance(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: shm.Connector{}}, pgtest.Options{})
}

func run(t *testing.T, size int, rank func(context.Context, *pg.Group) error) {
	require.NoError(t, errors.Join(pgtest.Errors(t.Context(), pg.Config{Size: size, Backend: shm.Connector{}}, rank)...))
}

func alloc(ctx context.Context, t *testing.T, g *pg.Group, n int) (pg.Buffer, []float32) {
	b, err := g.Alloc(ctx, pg.Float32, n)
	require.NoError(t, err)
	view, err := pg.View[float32](b)
	require.NoError(t, err)
	return b, view
}

func peerView(t *testing.T, g *pg.Group, b pg.Buffer, rank int) []float32 {
	peer, err := g.PeerBuffer(b, rank)
	require.NoError(t, err)
	view, err := pg.View[float32](peer)
	require.NoError(t, err)
	return view
}

func mappings(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return strings.Count(string(maps), "memfd:lockstep")
}

func TestRanksMayPassDifferentPlaces(t *testing.T) {
	const n = 5000
	run(t, 3, func(ctx context.Context, g *pg.Group) error {
		first, a := alloc(ctx, t, g, 2*n)
		second, b := alloc(ctx, t, g, n)
		for _, data := range [][]float32{a[7*g.Rank():][:n], [][]float32{a[:n], b, a[n:]}[g.Rank()]} {
			for i := range data {
				data[i] = float32(i + g.Rank())
			}
			require.NoError(t, g.AllReduce(ctx, pg.Of(data), pg.Avg))
			for i, x := range data {
				require.Equal(t, float32(i+1), x)
			}
		}
		return errors.Join(first.Free(), second.Free())
	})
}

func TestMemoryOutlivesTheGroupAndIsThenReleased(t *testing.T) {
	before := mappings(t)
	run(t, 2, func(ctx context.Context, g *pg.Group) error {
		b, own := alloc(ctx, t, g, 4096)
		own[4095] = 1
		require.NoError(t, g.AllReduce(ctx, b, pg.Sum))
		peer := peerView(t, g, b, 1-g.Rank())
		require.NoError(t, g.Close())
		assert.Equal(t, []float32{2, 0}, []float32{own[4095], peer[4095]})
		return b.Free()
	})
	assert.Equal(t, before, mappings(t))
}

func TestLatePeerCannotWriteAfterATimeout(t *testing.T) {
	timedOut, written := make(chan struct{}), make(chan struct{})
	run(t, 2, func(ctx context.Context, g *pg.Group) error {
		b, own := alloc(ctx, t, g, 10_000)
		defer func() { assert.NoError(t, b.Free()) }()
		if g.Rank() == 1 {
			defer close(written)
			theirs := peerView(t, g, b, 0)
			<-timedOut
			theirs[0], theirs[9999] = 666, 666
			return nil
		}
		own[0] = 5
		require.NoError(t, g.SetTimeout(100*time.Millisecond))
		assert.ErrorIs(t, g.AllReduce(ctx, b, pg.Sum), pg.ErrTimeout)
		close(timedOut)
		<-written
		assert.Equal(t, []float32{5, 0}, []float32{own[0], own[9999]})
		return nil
	})
}

func TestAllocBeyondTheHostIsRefused(t *testing.T) {
	run(t, 9, func(ctx context.Context, g *pg.Group) error {
		_, err := g.Alloc(ctx, pg.Uint8, 1<<40)
		assert.ErrorIs(t, err, pg.ErrInvalid)
		assert.ErrorContains(t, err, "need more than this host's")
		return g.Barrier(ctx)
	})
}

func TestSignalsOrderDirectWrites(t *testing.T) {
	const filled, drained = 3, pg.SignalChannels - 1
	run(t, 3, func(ctx context.Context, g *pg.Group) error {
		b, own := alloc(ctx, t, g, 100)
		defer func() { assert.NoError(t, b.Free()) }()
		next, previous := (g.Rank()+1)%3, (g.Rank()+2)%3
		theirs := peerView(t, g, b, next)
		for round := range 200 {
			theirs[50] = float32(10*round + g.Rank())
			require.NoError(t, errors.Join(g.PutSignal(next, filled), g.WaitSignal(ctx, previous, filled)))
			require.Equal(t, float32(10*round+previous), own[50])
			require.NoError(t, errors.Join(g.PutSignal(previous, drained), g.WaitSignal(ctx, next, drained)))
		}
		_, err := g.PeerBuffer(pg.Of(slices.Clone(own)), next)
		assert.ErrorContains(t, err, "not from this group's Alloc")
		assert.ErrorIs(t, g.PutSignal(next, pg.SignalChannels), pg.ErrInvalid)
		return nil
	})
}

func TestSignalFromARankThatLeft(t *testing.T) {
	run(t, 2, func(ctx context.Context, g *pg.Group) error {
		if g.Rank() == 1 {
			return errors.Join(g.PutSignal(0, 0), g.PutSignal(0, 0))
		}
		require.NoError(t, errors.Join(g.WaitSignal(ctx, 1, 0), g.WaitSignal(ctx, 1, 0)))
		assert.ErrorIs(t, g.WaitSignal(ctx, 1, 0), pg.ErrPeerLost)
		return nil
	})
}

func TestHostsFindsOneHost(t *testing.T) {
	s := store.NewMemory()
	var ranks errgroup.Group
	for rank := range 4 {
		ranks.Go(func() error {
			hosts, err := shm.Hosts(t.Context(), pg.Config{Rank: rank, Size: 4, Store: s})
			assert.Equal(t, []int{0, 0, 0, 0}, hosts)
			return err
		})
	}
	require.NoError(t, ranks.Wait())
}
