package hooks_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/reducer"
)

// clip limits each rank's gradients before they are summed.
func clip(ctx context.Context, g *pg.Group, b *hooks.Bucket) error {
	grads, err := pg.View[float32](b.Buffer)
	if err != nil {
		return err
	}
	for i, x := range grads {
		grads[i] = max(-1, min(x, 1))
	}
	return g.Do(ctx, pg.AllReduceOp(b.Buffer, pg.Sum).PreMul(b.Scale))
}

// A hook is a plain function. It goes into ddp.Config in the same way.
func ExampleHook() {
	params := []bucket.Param{{Name: "w", DType: pg.Float32}}
	errs := pgtest.Errors(context.Background(), pg.Config{Size: 2}, func(ctx context.Context, g *pg.Group) error {
		r, err := reducer.New(ctx, g, params, reducer.Config{Hook: clip, Order: []int{0}})
		if err != nil {
			return err
		}
		defer r.Close()
		pass, err := r.Begin(ctx, reducer.Batch{})
		if err != nil {
			return err
		}
		grad, _ := pg.View[float32](r.Grad(0))
		grad[0] = []float32{0.5, 100}[g.Rank()]
		if err := pass.Ready(0); err != nil {
			return err
		}
		if _, err = pass.Finish(); g.Rank() == 0 {
			fmt.Println(grad)
		}
		return err
	})
	fmt.Println(errors.Join(errs...))
	// Output:
	// [0.75]
	// <nil>
}

func ExampleHook_String() {
	power := hooks.PowerSGD(hooks.PowerSGDConfig{Rank: 2})
	fmt.Println(hooks.AllReduce(), hooks.FP16(), power, hooks.BF16Around(power), hooks.Hook(clip))
	// Output: allReduce fp16 powerSGD bf16Around hooks_test.clip
}
