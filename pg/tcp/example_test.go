package tcp_test

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/store"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

// The ranks here are goroutines. Ranks on several hosts would meet in a TCP store, and each would set Address.
func ExampleConnector() {
	meeting := store.NewMemory()
	defer meeting.Close()
	values := [][]float32{{1, 2}, {10, 20}}
	ranks, ctx := errgroup.WithContext(context.Background())
	for rank := range values {
		ranks.Go(func() error {
			g, err := pg.New(ctx, pg.Config{Rank: rank, Size: 2, Store: meeting, Backend: tcp.Connector{}})
			if err != nil {
				return err
			}
			return errors.Join(g.AllReduce(ctx, pg.Of(values[rank]), pg.Sum), g.Close())
		})
	}
	fmt.Println(ranks.Wait(), values)
	// Output: <nil> [[11 22] [11 22]]
}
