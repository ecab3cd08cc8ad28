package nccl_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/nccl"
	"github.com/lockstep-go/lockstep/pg/store"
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
	defer device.Free()
	if err := gpu.Copy(device, pg.Of(values)); err != nil {
		return err
	}
	if err := group.AllReduce(ctx, device, pg.Avg); err != nil {
		return err
	}
	return gpu.Copy(pg.Of(values), device)
}

// This needs a GPU. A job of several ranks gets its group from package launch.
func Example() {
	ctx := context.Background()
	group, err := pg.New(ctx, pg.Config{Size: 1, Store: store.NewMemory(), Backend: nccl.Connector{HighPriority: true}})
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	values := []float32{1, 2, 3}
	fmt.Println(average(ctx, group, values), values)
}

func ExampleConnector_Probe() {
	info, err := nccl.Connector{}.Probe()
	if err != nil {
		fmt.Println("no NCCL backend here:", err)
		return
	}
	fmt.Printf("NCCL %s, CUDA %s, GPUs %q\n", info.Version, info.Driver, info.GPUs)
}
