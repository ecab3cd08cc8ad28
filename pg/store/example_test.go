package store_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/lockstep-go/lockstep/pg/store"
)

func ExampleListen() {
	ctx := context.Background()
	config := store.TCPConfig{Secret: "known to the whole job"}
	server, err := store.Listen("127.0.0.1:0", config)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	client, err := store.Dial(ctx, server.Addr().String(), config)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	fmt.Println(store.WithPrefix(client, "run7").Add(ctx, "epochs", 3))
	fmt.Println(client.List(ctx))
	// Output:
	// 3 <nil>
	// [run7/epochs] <nil>
}

func ExampleOpenFile() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "job")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	for range 2 { // as two processes would
		file, err := store.OpenFile(ctx, filepath.Join(dir, "store"))
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(file.Add(ctx, "arrivals", 1))
		file.Close()
	}
	// Output:
	// 1 <nil>
	// 2 <nil>
}

func ExampleControl() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	control, err := store.NewControl(store.NewMemory(), 0, 3)
	if err != nil {
		log.Fatal(err)
	}
	_, err = control.Broadcast(ctx, "seed", nil, 2)
	fmt.Println(err)
	// Output: store: "seed" is still missing rank 2: context deadline exceeded
}
