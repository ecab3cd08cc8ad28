package reducer_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/reducer"
)

func Example() {
	params := []bucket.Param{{Name: "w", Shape: []int{2}, DType: pg.Float32}}
	errs := pgtest.Errors(context.Background(), pg.Config{Size: 2}, func(ctx context.Context, g *pg.Group) error {
		r, err := reducer.New(ctx, g, params, reducer.Config{})
		if err != nil {
			return err
		}
		defer r.Close()

		pass, err := r.Begin(ctx, reducer.Batch{})
		if err != nil {
			return err
		}
		grad, _ := pg.View[float32](r.Grad(0))
		grad[0], grad[1] = 10, float32(g.Rank()) // the backward pass
		if err := pass.Ready(0); err != nil {
			pass.Abandon(err)
			return err
		}
		if _, err := pass.Finish(); err != nil {
			return err
		}

		if grad, _ = pg.View[float32](r.Grad(0)); g.Rank() == 0 {
			fmt.Println(grad)
		}
		return nil
	})
	fmt.Println(errors.Join(errs...))
	// Output:
	// [10 0.5]
	// <nil>
}
