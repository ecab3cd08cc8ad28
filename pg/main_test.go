package pg_test

import (
	"context"
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/shm"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func backends() []pg.Connector {
	if runtime.GOOS != "linux" {
		return []pg.Connector{tcp.Connector{}}
	}
	return []pg.Connector{shm.Connector{}, tcp.Connector{}}
}

func onEachBackend(t *testing.T, size int, rank func(context.Context, *testing.T, *pg.Group) error) {
	for _, backend := range backends() {
		t.Run(backend.Name(), func(t *testing.T) {
			errs := pgtest.Errors(t.Context(), pg.Config{Size: size, Backend: backend}, func(ctx context.Context, g *pg.Group) error {
				return rank(ctx, t, g)
			})
			require.NoError(t, errors.Join(errs...))
		})
	}
}

func floats(n int) pg.Buffer { return pg.Of(make([]float32, n)) }

func assertBlames(t *testing.T, err, class error, culprit int) {
	t.Helper()
	if failure, ok := errors.AsType[*pg.Error](err); assert.True(t, ok, "got %v", err) {
		assert.Equal(t, class, failure.Class, "%v", err)
		assert.Equal(t, []int{culprit}, failure.Ranks, "%v", err)
	}
}

func newFake(t *testing.T, rank, size int) *pg.Group {
	g, err := pg.NewFake(rank, size)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Close()) })
	return g
}

// hooked is a backend that wraps another's Do and hides its optional interfaces, as a native backend lacks them.
type hooked struct {
	pg.Backend
	inner  pg.Connector
	before func(*pg.Call)
}

func (hooked) Name() string         { return "hooked" }
func (hooked) Supports(pg.Op) error { return nil }

func (h hooked) Connect(ctx context.Context, c pg.Config) (_ pg.Backend, err error) {
	h.Backend, err = h.inner.Connect(ctx, c)
	return h, err
}

func (h hooked) Do(ctx context.Context, call *pg.Call) error {
	h.before(call)
	return h.Backend.Do(ctx, call)
}
