package launch_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
)

func ExampleRun() {
	err := launch.Run(context.Background(), launch.Config{Procs: 4}, func(ctx context.Context, group *pg.Group) error {
		total := []int64{int64(group.Rank())}
		if err := group.AllReduce(ctx, pg.Of(total), pg.Sum); err != nil {
			return err
		}
		if group.Rank() == 0 {
			fmt.Println(total[0])
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleJoin() {
	group, err := launch.Join(context.Background(), launch.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	fmt.Printf("rank %d of %d\n", group.Rank(), group.Size())
}
