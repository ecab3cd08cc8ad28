package pg_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

// witness knows of a failure without being a pg.Monitor.
type witness struct{ hooked }

func (w witness) Connect(ctx context.Context, c pg.Config) (_ pg.Backend, err error) {
	w.Backend, err = tcp.Connector{}.Connect(ctx, c)
	return w, err
}

func (witness) Failure() *pg.Error {
	return &pg.Error{Class: pg.ErrPeerLost, Ranks: []int{0}, Reason: "rank 0 died"}
}

func TestAnyBackendCanTellOfAFailure(t *testing.T) {
	err := pgtest.Errors(t.Context(), pg.Config{Size: 1, Backend: witness{}}, func(ctx context.Context, g *pg.Group) error {
		defer g.Reserve("held").Release()
		return g.Barrier(ctx)
	})[0]
	assertBlames(t, err, pg.ErrPeerLost, 0)
}

// Each case would otherwise end in a timeout.
func TestGroupsThatCompareThroughTheStoreHearOfFailures(t *testing.T) {
	const culprit = 1
	plain := hooked{inner: tcp.Connector{}, before: func(*pg.Call) {}}
	for name, c := range map[string]pg.Config{
		"no monitor":           {Backend: plain},
		"no monitor, detail":   {Backend: plain, Debug: pg.DebugDetail},
		"two backends":         {Backend: tcp.Connector{}, DeviceBackend: plain},
		"two backends, detail": {Backend: tcp.Connector{}, DeviceBackend: plain, Debug: pg.DebugDetail},
	} {
		for fault, f := range map[string]struct {
			commit func(context.Context, *pg.Group)
			class  error
		}{
			"abort": {func(_ context.Context, g *pg.Group) { g.Abort(errors.New("the disk is full")) }, pg.ErrAborted},
			"close": {func(_ context.Context, g *pg.Group) { assert.NoError(t, g.Close()) }, pg.ErrPeerLost},
			"refusal": {func(ctx context.Context, g *pg.Group) {
				assert.ErrorIs(t, g.Broadcast(ctx, floats(1), -1), pg.ErrInvalid)
				assertBlames(t, g.Barrier(ctx), pg.ErrMismatch, culprit)
			}, pg.ErrMismatch},
		} {
			t.Run(name+"/"+fault, func(t *testing.T) {
				c.Size = 3
				var healthy sync.WaitGroup
				healthy.Add(c.Size)
				require.NoError(t, errors.Join(pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
					assert.ErrorIs(t, g.Broadcast(ctx, floats(1), -1), pg.ErrInvalid)
					err := g.Barrier(ctx)
					healthy.Done()
					if healthy.Wait(); g.Rank() == culprit {
						f.commit(ctx, g)
					} else {
						assertBlames(t, g.Barrier(ctx), f.class, culprit)
					}
					return err
				})...))
			})
		}
	}
}
