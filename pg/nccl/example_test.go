package nccl_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
	"github.com/lockstep-go/lockstep/pg/nccl"
)

func average(ctx context.Context, group *pg.Group, values []float32) error {
	gpu, err := nccl.GPUOf(group)
	if err != nil {
		return err
	}
	device, err := gpu.Alloc(pg.Float32, len(values))
	if err != nil {
		return err
	}
	if err = gpu.Copy(device, pg.Of(values)); err == nil {
		err = group.AllReduce(ctx, device, pg.Avg)
	}
	if err == nil {
		err = gpu.Copy(pg.Of(values), device)
	}
	return errors.Join(err, device.Free())
}

// This needs a GPU for each rank.
func Example() {
	config := launch.Config{Procs: 2, Backend: "nccl", Connectors: []pg.Connector{nccl.Connector{}}}
	err := launch.Run(context.Background(), config, func(ctx context.Context, group *pg.Group) error {
		values := []float32{float32(group.Rank())}
		err := average(ctx, group, values)
		fmt.Println(values)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleDevices() {
	names, err := nccl.Devices()
	if err != nil {
		fmt.Println("no NCCL backend here:", err)
		return
	}
	fmt.Printf("room for %d ranks, on %q\n", len(names), names)
}
