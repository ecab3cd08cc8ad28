package debug_test

import (
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/lockstep-go/lockstep/logger/debug"
	"github.com/lockstep-go/lockstep/pg"
)

func Example() {
	group, err := pg.NewFake(0, 4)
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()

	mux := debug.Handler(group) // and each model's Recorder
	mux.HandleFunc("GET /epoch", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "epoch 3") })
	server, err := debug.Serve(0, mux)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	response, err := http.Get(server.URL() + "/epoch")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fmt.Println(string(body), err)
	// Output: epoch 3 <nil>
}
