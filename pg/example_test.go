package pg_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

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

func ExampleGroup_Alloc() {
	onRanks(2, func(ctx context.Context, group *pg.Group) error {
		buffer, err := group.Alloc(ctx, pg.Float32, 1<<20)
		if err != nil {
			return err
		}
		values, err := pg.View[float32](buffer)
		if err != nil {
			return err
		}
		values[0] = float32(group.Rank())
		err = group.AllReduce(ctx, buffer, pg.Avg)
		if group.Rank() == 0 {
			fmt.Println(values[0])
		}
		return errors.Join(err, buffer.Free())
	})
	// Output: 0.5
}

func ExampleGroup_SendRecv() {
	onRanks(3, func(ctx context.Context, group *pg.Group) error {
		const tag = 0
		next, previous := (group.Rank()+1)%group.Size(), (group.Rank()+group.Size()-1)%group.Size()
		sent, received := []int{10 * group.Rank()}, []int{0}
		source, err := group.SendRecv(ctx, pg.Of(sent), next, pg.Of(received), previous, tag)
		if group.Rank() == 0 {
			fmt.Println(received, "from rank", source)
		}
		return err
	})
	// Output: [20] from rank 2
}

func ExampleGroup_SparseAllReduce() {
	onRanks(2, func(ctx context.Context, group *pg.Group) error {
		s := pg.Sparse{Rows: []int64{9, int64(group.Rank())}, Width: 2, Values: pg.Of([]float32{1, 2, 3, 4})}
		if err := group.SparseAllReduce(ctx, &s, pg.Sum); err != nil {
			return err
		}
		values, err := pg.View[float32](s.Values)
		if group.Rank() == 0 {
			fmt.Println(s.Rows, values)
		}
		return err
	})
	// Output: [0 1 9] [3 4 3 4 2 4]
}

func ExampleGroup_Reserve() {
	onRanks(2, func(ctx context.Context, group *pg.Group) error {
		var background errgroup.Group
		turn := group.Reserve("statistics")
		background.Go(func() error {
			defer turn.Release()
			return turn.Group().AllReduce(ctx, pg.Of([]float64{1}), pg.Max)
		})
		err := group.Barrier(ctx) // comes after the turn on every rank
		if group.Rank() == 0 {
			for _, call := range group.History() {
				fmt.Println(call.Seq, call.Op)
			}
		}
		return errors.Join(err, background.Wait())
	})
	// Output:
	// 1 allreduce float64[1] max
	// 2 barrier
}

func ExampleNewFake() {
	group, err := pg.NewFake(0, 1024)
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	samples := []int{32}
	err = group.AllReduce(context.Background(), pg.Of(samples), pg.Sum)
	fmt.Println(samples, err)
	// Output: [32768] <nil>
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
