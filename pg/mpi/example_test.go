package mpi_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
	"github.com/lockstep-go/lockstep/pg/mpi"
	"github.com/lockstep-go/lockstep/pg/ucc"
)

// One binary runs on the Go backends, or on MPI or UCC when LOCKSTEP_BACKEND says so.
func Example() {
	config := launch.Config{Connectors: []pg.Connector{mpi.Connector{}, ucc.Connector{}}}
	err := launch.Run(context.Background(), config, func(ctx context.Context, group *pg.Group) error {
		ranks := []float32{1}
		err := group.AllReduce(ctx, pg.Of(ranks), pg.Sum)
		fmt.Println(ranks[0], "ranks over", group.BackendName())
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}
