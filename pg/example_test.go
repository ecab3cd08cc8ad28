package pg_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

// onRanks stands in for launch.Run, with goroutines for processes.
func onRanks(size int, rank func(context.Context, *pg.Group) error) {
	if err := errors.Join(pgtest.Errors(context.Background(), pg.Config{Size: size}, rank)...); err != nil {
		log.Fatal(err)
	}
}

func ExampleGroup_AllReduce() {
	onRanks(3, func(ctx context.Context, group *pg.Group) error {
		values := []float32{1, float32(group.Rank())}
		if err := group.AllReduce(ctx, pg.Of(values), pg.Sum); err != nil {
			return err
		}
		if group.Rank() == 0 {
			fmt.Println(values)
		}
		return nil
	})
	// Output: [3 3]
}

func ExampleGroup_Start() {
	onRanks(2, func(ctx context.Context, group *pg.Group) error {
		loss, samples := []float64{float64(1 + group.Rank())}, []int{64}
		work := group.Start(ctx,
			pg.AllReduceOp(pg.Of(loss), pg.Sum).PreMul(0.5),
			pg.AllReduceOp(pg.Of(samples), pg.Sum))
		// Anything that leaves loss and samples alone can run here.
		if err := work.Wait(); err != nil {
			return err
		}
		if group.Rank() == 0 {
			fmt.Println(loss, samples)
		}
		return nil
	})
	// Output: [1.5] [128]
}

func ExampleGroup_Split() {
	onRanks(4, func(ctx context.Context, group *pg.Group) error {
		half, err := group.Split(ctx, "half", group.Rank()/2, 0)
		if err != nil {
			return err
		}
		defer half.Close()
		if group.Rank() == 3 {
			fmt.Println(half.Rank(), half.ParentRanks())
		}
		return half.Barrier(ctx)
	})
	// Output: 1 [2 3]
}

func ExampleError() {
	onRanks(3, func(ctx context.Context, group *pg.Group) error {
		values := make([]float32, []int{4, 4, 5}[group.Rank()])
		err := group.AllReduce(ctx, pg.Of(values), pg.Sum)
		if failure, ok := errors.AsType[*pg.Error](err); ok && group.Rank() == 0 {
			fmt.Println(errors.Is(err, pg.ErrMismatch), failure.Ranks)
		}
		return nil
	})
	// Output: true [2]
}
