package pgtest_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestRankThatStopsAbortsTheOthers(t *testing.T) {
	for reason, stop := range map[string]func(){"panic: boom": func() { panic("boom") }, "goroutine exited": runtime.Goexit} {
		for _, err := range pgtest.Errors(t.Context(), pg.Config{Size: 2}, func(ctx context.Context, g *pg.Group) error {
			if g.Rank() == 1 {
				stop()
			}
			return g.Barrier(ctx)
		}) {
			assert.ErrorContains(t, err, reason)
		}
	}
}

// faulty flips the last bit that one kind of collective writes.
type faulty struct {
	pg.Backend
	kind pg.Kind
}

func (faulty) Name() string { return "faulty" }

func (f faulty) Connect(ctx context.Context, c pg.Config) (_ pg.Backend, err error) {
	f.Backend, err = tcp.Connector{}.Connect(ctx, c)
	return f, err
}

func (f faulty) Do(ctx context.Context, call *pg.Call) error {
	err := f.Backend.Do(ctx, call)
	if op := call.Ops[0]; op.Kind == f.kind && op.Out.Len() > 0 && op.Out.DType() == pg.Float32 {
		op.Out.Bytes()[op.Out.Size()-1] ^= 1
	}
	return err
}

func TestSuiteCatchesAWrongBit(t *testing.T) {
	for kind := pg.KindBroadcast; kind <= pg.KindAllToAll; kind++ {
		err := pgtest.Errors(t.Context(), pg.Config{Size: 1, Backend: faulty{kind: kind}}, func(ctx context.Context, g *pg.Group) error {
			return pgtest.CheckGroup(ctx, g, pgtest.Options{})
		})[0]
		assert.ErrorContains(t, err, ": "+kind.String()+" of float32")
	}
}

func ExampleErrors() {
	errs := pgtest.Errors(context.Background(), pg.Config{Size: 2}, func(ctx context.Context, group *pg.Group) error {
		return group.Barrier(ctx)
	})
	fmt.Println(errs)
	// Output: [<nil> <nil>]
}
