package shm_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/shm"
)

func ExampleConnector() {
	c := pg.Config{Size: 2, Backend: shm.Connector{}}
	fmt.Println(pgtest.Errors(context.Background(), c, func(ctx context.Context, group *pg.Group) error {
		gradients, err := group.Alloc(ctx, pg.Float32, 1<<20)
		if err != nil {
			return err
		}
		err = group.AllReduce(ctx, gradients, pg.Avg) // one pass, no copy
		return errors.Join(err, gradients.Free())
	}))
	// Output: [<nil> <nil>]
}

// Rank 0 writes straight into rank 1's memory, and then tells it so.
func ExampleConnector_symmetricMemory() {
	c := pg.Config{Size: 2, Backend: shm.Connector{}}
	fmt.Println(pgtest.Errors(context.Background(), c, func(ctx context.Context, group *pg.Group) error {
		const channel = 0
		mailbox, err := group.Alloc(ctx, pg.Uint8, 5)
		if err != nil {
			return err
		}
		defer func() { _ = mailbox.Free() }()
		if group.Rank() == 0 {
			theirs, err := group.PeerBuffer(mailbox, 1)
			copy(theirs.Bytes(), "hello")
			return errors.Join(err, group.PutSignal(1, channel))
		}
		err = group.WaitSignal(ctx, 0, channel)
		fmt.Printf("%s\n", mailbox.Bytes())
		return err
	}))
	// Output:
	// hello
	// [<nil> <nil>]
}
