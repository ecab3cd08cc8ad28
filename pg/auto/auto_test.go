package auto_test

import (
	"context"
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/auto"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

func TestOneHostUsesSharedMemoryWhereThereIsAny(t *testing.T) {
	want := "tcp"
	if runtime.GOOS == "linux" {
		want = "shm"
	}
	for _, size := range []int{1, 3} {
		errs := pgtest.Errors(t.Context(), pg.Config{Size: size, Backend: auto.Connector{}}, func(ctx context.Context, g *pg.Group) error {
			assert.Equal(t, want, g.BackendName())
			return g.Barrier(ctx)
		})
		require.NoError(t, errors.Join(errs...))
	}
}
