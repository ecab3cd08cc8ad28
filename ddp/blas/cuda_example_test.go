package blas_test

import (
	"context"
	"log"

	"github.com/lockstep-go/lockstep/ddp/blas"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
)

func ExampleUseCUDA() {
	err := launch.Run(context.Background(), launch.Config{Procs: 2}, func(_ context.Context, group *pg.Group) error {
		name, err := blas.UseCUDA(blas.CUDAConfig{LocalRank: group.LocalRank()})
		if err != nil {
			return err
		}
		log.Println("matrix products run on", name)
		return nil // and here, train
	})
	if err != nil {
		log.Fatal(err)
	}
}
