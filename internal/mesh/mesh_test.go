package mesh

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/store"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func loopbackPlan(t testing.TB) Plan {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return Plan{Name: "test", Listener: listener, Address: listener.Addr().String(),
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}}
}

func connections(t testing.TB, size int) [][]net.Conn {
	s, conns := store.NewMemory(), make([][]net.Conn, size)
	var all errgroup.Group
	for rank := range size {
		plan := loopbackPlan(t)
		all.Go(func() (err error) {
			conns[rank], err = Dial(t.Context(), pg.Config{Rank: rank, Size: size, Store: s, Secret: "s"}, plan)
			return err
		})
	}
	require.NoError(t, all.Wait())
	return conns
}

// meshes runs the first ranks of a group, and leaves the rest as bare connections that never speak.
func meshes(t testing.TB, size, running int, p pulse) ([]*Mesh, [][]net.Conn) {
	conns := connections(t, size)
	all := make([]*Mesh, running)
	for rank := range all {
		all[rank] = newMesh(rank, conns[rank], p)
	}
	t.Cleanup(func() {
		for _, silent := range conns[running:] {
			CloseAll(silent)
		}
		for _, m := range all {
			assert.NoError(t, m.Close())
		}
	})
	return all, conns
}

func healthy(t testing.TB, size int) []*Mesh {
	all, _ := meshes(t, size, size, pulseFor(pg.Config{Size: size, Timeout: time.Hour}))
	return all
}

func post(m *Mesh, ops ...pg.Op) pg.Pending { return m.Post(ops) }

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = io.ReadFull(rand.NewChaCha8([32]byte{byte(n)}), b)
	return b
}

func requireBlames(t *testing.T, err, class error, culprits ...int) {
	t.Helper()
	require.ErrorIs(t, err, class)
	failure, _ := errors.AsType[*pg.Error](err)
	require.Equal(t, culprits, failure.Ranks, "%v", err)
}

func TestMessagesOfEverySizeArriveInOrder(t *testing.T) {
	all := healthy(t, 2)
	sizes := []int{0, 1, maxEager, maxEager + 1, 3*maxPayload + 5, 7, maxPayload}
	for range 10 { // enough to exhaust the eager budget
		sizes = append(sizes, maxEager-1, 0)
	}
	for _, to := range []int{0, 1} {
		var sends []pg.Op
		for _, size := range sizes {
			sends = append(sends, pg.SendOp(pg.Of(noise(size)), to, 3))
		}
		sent := all[0].Post(sends)
		for _, size := range sizes {
			got := make([]byte, size)
			ops := []pg.Op{pg.RecvOp(pg.Of(got), pg.AnySource, 3)}
			require.NoError(t, all[to].Post(ops)(t.Context()))
			assert.Equal(t, noise(size), got)
			assert.Equal(t, 0, ops[0].Peer)
		}
		require.NoError(t, sent(t.Context()))
	}
}

func TestDeathIsBlamedOnTheDeadRankByAll(t *testing.T) {
	all, conns := meshes(t, 4, 3, pulse{time.Hour, 10})
	conns[3][0].Close() // only rank 0 can notice
	<-all[0].Done()
	go all[0].Close()
	for _, m := range all {
		<-m.Done()
		requireBlames(t, m.Err(), pg.ErrPeerLost, 3)
	}
}

func TestGoodbyeFailsOnlyWhatNeedsTheRank(t *testing.T) {
	all := healthy(t, 3)
	require.NoError(t, post(all[2], pg.SendOp(pg.Of([]int32{7}), 0, 0))(t.Context()))
	require.NoError(t, all[2].Close())
	<-all[0].Gone(2)
	got := []int32{0}
	require.NoError(t, post(all[0], pg.RecvOp(pg.Of(got), 2, 0))(t.Context()))
	assert.Equal(t, []int32{7}, got)
	requireBlames(t, post(all[0], pg.RecvOp(pg.Of(got), 2, 0))(t.Context()), pg.ErrPeerLost, 2)
	requireBlames(t, post(all[0], pg.SendOp(pg.Of(got), 2, 0))(t.Context()), pg.ErrPeerLost, 2)
	assert.Nil(t, all[0].Err())
	assert.Equal(t, []int{0, 1}, all[0].Alive())

	require.NoError(t, all[1].Close())
	assert.ErrorIs(t, post(all[0], pg.RecvOp(pg.Of(got), pg.AnySource, 0))(t.Context()), pg.ErrPeerLost)
}
