package pg_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/store"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestJoiningNamesWhatIsWrong(t *testing.T) {
	for reason, c := range map[string]struct {
		ranks []pg.Config
		class error
	}{
		"rank 1 and rank 2 did not join": {[]pg.Config{{Size: 3}}, pg.ErrTimeout},
		"rank 0 has joined already":      {[]pg.Config{{Size: 2}, {Size: 2}}, pg.ErrMismatch},
		"rank 1 has size 3":              {[]pg.Config{{Size: 2}, {Rank: 1, Size: 3}}, pg.ErrMismatch},
		"rank order true":                {[]pg.Config{{Size: 2}, {Rank: 1, Size: 2, RankOrder: true}}, pg.ErrMismatch},
		"no rank 2 in a group of 2":      {[]pg.Config{{Rank: 2, Size: 2}}, pg.ErrInvalid},
	} {
		s, errs := store.NewMemory(), make([]error, len(c.ranks))
		var joining sync.WaitGroup
		for i, config := range c.ranks {
			config.Store, config.Backend, config.Timeout = s, tcp.Connector{}, 500*time.Millisecond
			joining.Go(func() { _, errs[i] = pg.New(t.Context(), config) })
		}
		joining.Wait()
		assert.NotContains(t, errs, error(nil))
		assert.ErrorIs(t, errors.Join(errs...), c.class)
		assert.ErrorContains(t, errors.Join(errs...), reason)
	}
}

func TestAbsentRankIsWarnedOfThenNamed(t *testing.T) {
	for _, backend := range backends() {
		core, logs := observer.New(zap.WarnLevel)
		failed := make(chan struct{})
		c := pg.Config{Size: 2, Backend: backend, Logger: zap.New(core)}
		errs := pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
			if g.Rank() == 1 {
				<-failed
				return nil
			}
			defer close(failed)
			return errors.Join(g.SetTimeout(400*time.Millisecond), g.Barrier(ctx))
		})
		assert.ErrorIs(t, errs[0], pg.ErrTimeout)
		assert.ErrorContains(t, errs[0], "barrier: timeout: rank 0 waited 400ms for rank 1")
		assert.Equal(t, 1, logs.FilterField(zap.String("missing", "rank 1")).Len())
	}
}

func TestContextDeadlineIsATimeout(t *testing.T) {
	for name, call := range map[string]func(context.Context, *pg.Group) error{
		"collective": func(ctx context.Context, g *pg.Group) error { return g.Barrier(ctx) },
		"receive": func(ctx context.Context, g *pg.Group) error {
			_, err := g.Recv(ctx, floats(1), 1, 0)
			return err
		},
	} {
		failed := make(chan struct{})
		errs := pgtest.Errors(t.Context(), pg.Config{Size: 2}, func(ctx context.Context, g *pg.Group) error {
			if g.Rank() == 1 {
				<-failed
				return nil
			}
			defer close(failed)
			ctx, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
			defer cancel()
			return call(ctx, g)
		})
		assert.ErrorIs(t, errs[0], pg.ErrTimeout, name)
		assert.ErrorIs(t, errs[0], context.DeadlineExceeded, name)
		assert.ErrorContains(t, errs[0], "for rank 1", name)
	}
}

func TestCallBehindItsOwnTurnTimesOut(t *testing.T) {
	g := newFake(t, 0, 2)
	require.NoError(t, g.SetTimeout(50*time.Millisecond))
	turn := g.Reserve("hook")
	defer turn.Release()
	err := g.Barrier(t.Context())
	assert.ErrorIs(t, err, pg.ErrTimeout)
	assert.ErrorContains(t, err, "the group that it is given")
}

func TestTurnsKeepTheirOrderAndShowInTheHistory(t *testing.T) {
	g, ctx := newFake(t, 0, 2), t.Context()
	first, second := g.Reserve("first"), g.Reserve("second")
	last := g.Start(ctx, pg.BarrierOp())
	waiting := second.Group().Start(ctx, pg.BroadcastOp(floats(3), 0))
	second.Release()
	assert.ErrorContains(t, second.Group().Barrier(ctx), "released")
	assert.ErrorContains(t, second.Group().Reserve("late").Wait(ctx), "released")
	require.NoError(t, first.Wait(ctx))
	nested := first.Group().Reserve("inner")
	require.NoError(t, nested.Group().AllReduce(ctx, floats(2), pg.Sum))
	nested.Release()
	first.Release()
	first.Release()
	require.NoError(t, errors.Join(waiting.Wait(), last.Wait()))

	var calls []string
	for _, r := range g.History() {
		calls = append(calls, fmt.Sprint(r.Seq, "|", r.Label, "|", r.Op, "|", r.Bytes, "|", r.State))
	}
	assert.Equal(t, []string{"1|first/inner|allreduce float32[2] sum|8|done", "2|second|broadcast float32[3] root 0|12|done", "3||barrier|0|done"}, calls)
	assert.EqualValues(t, 8, first.BytesSent())

	for range 300 {
		require.NoError(t, g.Barrier(ctx))
	}
	assert.Len(t, g.History(), 256)
	assert.EqualValues(t, 303, g.History()[255].Seq)
}

func TestBlockingCollectiveAllocatesNothing(t *testing.T) {
	pgtest.Run(t, 1, func(ctx context.Context, g *pg.Group) (err error) {
		data := floats(2)
		assert.Zero(t, testing.AllocsPerRun(100, func() { err = g.AllReduce(ctx, data, pg.Sum) }))
		return err
	})
}

func TestShutdownWaitsForWorkAndForAllRanks(t *testing.T) {
	onEachBackend(t, 3, func(ctx context.Context, t *testing.T, g *pg.Group) error {
		total := []int{1}
		work := g.Start(ctx, pg.AllReduceOp(pg.Of(total), pg.Sum))
		err := errors.Join(g.Shutdown(ctx), work.Wait())
		assert.Equal(t, []int{3}, total)
		assert.ErrorContains(t, g.Barrier(ctx), "closed")
		assert.ErrorIs(t, g.Err(), pg.ErrAborted)
		return err
	})
}

func TestBackendPanicIsAnError(t *testing.T) {
	c := pg.Config{Size: 1, Backend: hooked{inner: tcp.Connector{}, before: func(*pg.Call) { panic("boom") }}}
	err := pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error { return g.Barrier(ctx) })[0]
	assert.ErrorIs(t, err, pg.ErrAborted)
	assert.ErrorContains(t, err, "the backend panicked: boom")
}

func TestDebugDetailComparesBeforeTheBackendRuns(t *testing.T) {
	var reached atomic.Int64
	core, logs := observer.New(zap.InfoLevel)
	c := pg.Config{Size: 3, Logger: zap.New(core), Backend: hooked{inner: tcp.Connector{}, before: func(*pg.Call) { reached.Add(1) }}}
	require.NoError(t, c.Debug.UnmarshalText([]byte("DETAIL")))
	name, _ := c.Debug.MarshalText()
	require.Equal(t, "detail", string(name))
	require.ErrorIs(t, c.Debug.UnmarshalText([]byte("loud")), pg.ErrInvalid)
	for _, err := range pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
		return errors.Join(g.Barrier(ctx), g.AllReduce(ctx, floats(1+g.Rank()/2), pg.Sum))
	}) {
		assert.ErrorContains(t, err, "rank 2 made allreduce float32[2] sum")
	}
	assert.EqualValues(t, 3, reached.Load(), "only the barrier")
	assert.Equal(t, 3, logs.FilterMessage("joined").Len())
	assert.Equal(t, 6, logs.FilterMessage("call").Len())
}

func TestDeviceBuffersGoToTheDeviceBackend(t *testing.T) {
	var onDevice atomic.Int64
	device := hooked{inner: tcp.Connector{}, before: func(call *pg.Call) {
		onDevice.Add(1)
		call.Ops[0] = pg.BarrierOp()
	}}
	errs := pgtest.Errors(t.Context(), pg.Config{Size: 2, Backend: tcp.Connector{}, DeviceBackend: device}, func(ctx context.Context, g *pg.Group) error {
		assert.Equal(t, "tcp+hooked", g.BackendName())
		remote, err := pg.DeviceBuffer(pg.Float32, 0x1000, 4, nil)
		total := []int{1}
		err = errors.Join(err, g.AllReduce(ctx, remote, pg.Sum), g.AllReduce(ctx, pg.Of(total), pg.Sum))
		assert.Equal(t, []int{2}, total)
		return err
	})
	require.NoError(t, errors.Join(errs...))
	assert.EqualValues(t, 2, onDevice.Load())

	onEachBackend(t, 2, func(ctx context.Context, t *testing.T, g *pg.Group) error {
		remote, _ := pg.DeviceBuffer(pg.Float32, 0x1000, 4, nil)
		assert.ErrorIs(t, g.AllReduce(ctx, remote, pg.Sum), pg.ErrUnsupported)
		return g.Barrier(ctx)
	})
}

func TestFakeStandsInForALargeJob(t *testing.T) {
	g, ctx := newFake(t, 700, 1024), t.Context()
	sum, mean, all := []float32{2}, []float32{2}, make([]int, 1024)
	require.NoError(t, g.Do(ctx,
		pg.AllReduceOp(pg.Of(sum), pg.Sum), pg.AllReduceOp(pg.Of(mean), pg.Sum).PreMul(1.0/1024), pg.AllGatherOp(pg.Of(all), pg.Of([]int{7}))))
	assert.Equal(t, []float32{2048, 2}, slices.Concat(sum, mean))
	assert.Equal(t, slices.Repeat([]int{7}, 1024), all)

	sub, err := g.Subgroup(ctx, "pair", []int{3, 700})
	require.NoError(t, err)
	assert.Equal(t, []int{1, 2}, []int{sub.Rank(), sub.Size()})
	source, err := sub.Recv(ctx, pg.Of(sum), pg.AnySource, 0)
	assert.NoError(t, errors.Join(err, sub.Close()))
	assert.Equal(t, []float32{0, 0}, []float32{float32(source), sum[0]})
}
