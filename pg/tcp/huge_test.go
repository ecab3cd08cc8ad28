// The race detector would need several times the memory.
//go:build !race && (amd64 || arm64)

package tcp_test

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/internal/peertest"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestBuffersOverTwoGiB(t *testing.T) {
	if os.Getenv("LOCKSTEP_PEERS") == "" {
		peertest.Missing(t, "it takes 5 GiB of memory, so it runs only with the peers: set LOCKSTEP_PEERS")
	}
	const count, stride = 1<<28 + 1<<10, 509
	require.NoError(t, run(t, 2, tcp.Connector{}, func(ctx context.Context, g *pg.Group) error {
		data := make([]int64, count)
		for _, step := range []struct {
			op     pg.Op
			factor int64
		}{
			{pg.AllReduceOp(pg.Of(data), pg.Sum), 3},
			{pg.BroadcastOp(pg.Of(data), 1), 2},
			{[]pg.Op{pg.SendOp(pg.Of(data), 1, 0), pg.RecvOp(pg.Of(data), 0, 0)}[g.Rank()], 1},
		} {
			for i := count - 1; i >= 0; i -= stride {
				data[i] = int64(i) * int64(g.Rank()+1)
			}
			if err := g.Do(ctx, step.op); err != nil {
				return err
			}
			for i := count - 1; i >= 0; i -= stride {
				if data[i] != int64(i)*step.factor {
					return fmt.Errorf("%v: element %d is %d", step.op, i, data[i])
				}
			}
		}
		return nil
	}))
}
