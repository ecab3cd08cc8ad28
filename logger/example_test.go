package logger_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A ddp.Model makes its own Recorder. A program that drives a reducer itself makes one like this.
func ExampleRecorder_Stats() {
	ctx := context.Background()
	group, err := pg.NewFake(0, 4)
	check(err)
	defer group.Close()
	recorder, err := logger.New(group, nil, logger.Config{}, logger.Model{Name: "linear"})
	check(err)
	defer recorder.Close()

	params := []bucket.Param{{Name: "w", Shape: []int{100, 10}, DType: pg.Float32}}
	r, err := reducer.New(ctx, group, params, reducer.Config{Hook: hooks.FP16(), Recorder: recorder})
	check(err)
	defer r.Close()
	for range 150 {
		pass, err := r.Begin(ctx, reducer.Batch{})
		check(err)
		recorder.Backward()
		check(pass.Ready(0))
		_, err = pass.Finish()
		check(err)
	}

	stats := recorder.Stats()
	fmt.Println(stats.Samples, "of", stats.Iteration, "steps were timed")
	for i, b := range stats.Buckets {
		fmt.Println("bucket", i, "sent", b.Sent, "bytes for", b.Bytes)
	}
	// Output:
	// 11 of 150 steps were timed
	// bucket 0 sent 2000 bytes for 4000
}

func ExampleWriteFlight() {
	group, err := pg.NewFake(0, 4)
	check(err)
	defer group.Close()
	check(group.Barrier(context.Background()))
	check(logger.WriteFlight(os.Stderr, group))
	// Output:
}
