package pg_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

// slowToAsk is a Monitor that misses rank 1 at the warning, and lets the test answer at the timeout.
type slowToAsk struct {
	hooked
	asked     int
	atTimeout func() []int
}

func (s *slowToAsk) Connect(ctx context.Context, c pg.Config) (_ pg.Backend, err error) {
	s.Backend, err = tcp.Connector{}.Connect(ctx, c)
	return s, err
}

func (*slowToAsk) Failure() *pg.Error { return nil }
func (*slowToAsk) Alive() []int       { return nil }

func (s *slowToAsk) Laggards() []int {
	if s.asked++; s.asked == 1 {
		return []int{1}
	}
	return s.atTimeout()
}

// longEnoughToWarn is more than the watchdog can count in two looks, however late they come.
const longEnoughToWarn = 2100 * time.Millisecond

func TestRankThatWakesAtTheTimeout(t *testing.T) {
	run := func(t *testing.T, backend *slowToAsk, after func()) error {
		t.Parallel()
		return pgtest.Errors(t.Context(), pg.Config{Size: 1, Backend: backend}, func(ctx context.Context, g *pg.Group) error {
			if err := g.SetTimeout(longEnoughToWarn); err != nil {
				return err
			}
			err := g.Barrier(ctx)
			after()
			if time.Sleep(50 * time.Millisecond); err != nil { // for a verdict to come, if one is to
				return err
			}
			return g.Err()
		})[0]
	}
	t.Run("and lets the call end gets no other rank blamed", func(t *testing.T) {
		woken, ended := make(chan struct{}), make(chan struct{})
		backend := &slowToAsk{hooked: hooked{before: func(*pg.Call) { <-woken }}, atTimeout: sync.OnceValue(func() []int {
			close(woken)
			<-ended
			return []int{2}
		})}
		require.NoError(t, run(t, backend, func() { close(ended) }))
	})
	t.Run("too late is named, and not one that was between two calls", func(t *testing.T) {
		backend := new(slowToAsk)
		backend.atTimeout = func() []int { return map[int][]int{2: {2}}[backend.asked] }
		backend.before = func(*pg.Call) {
			for backend.Backend.(pg.Monitor).Failure() == nil {
				time.Sleep(10 * time.Millisecond)
			}
		}
		assertBlames(t, run(t, backend, func() {}), pg.ErrTimeout, 1)
	})
}
