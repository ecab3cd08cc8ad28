package ucc_test

import (
	"context"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
	"github.com/lockstep-go/lockstep/pg/ucc"
)

// This program always runs on the UCC that comes with HPC-X.
func Example() {
	hpcx := ucc.Connector{Library: "/opt/hpcx/ucc/lib/libucc.so.1"}
	config := launch.Config{Backend: hpcx.Name(), Connectors: []pg.Connector{hpcx}}
	err := launch.Run(context.Background(), config, func(ctx context.Context, group *pg.Group) error {
		return group.Barrier(ctx)
	})
	if err != nil {
		log.Fatal(err)
	}
}
