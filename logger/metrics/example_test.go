package metrics_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/logger/debug"
	"github.com/lockstep-go/lockstep/logger/metrics"
	"github.com/lockstep-go/lockstep/pg"
)

// serve adds /metrics to a rank's debug handler.
func serve(group *pg.Group, recorder *logger.Recorder, port int) (*debug.Server, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(recorder))
	mux := debug.Handler(group, recorder)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return debug.Serve(port, mux)
}

func ExampleNewCollector() {
	group, err := pg.NewFake(0, 4)
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	recorder, err := logger.New(group, nil, logger.Config{}, logger.Model{}) // or a ddp.Model's Recorder
	if err != nil {
		log.Fatal(err)
	}
	defer recorder.Close()

	server, err := serve(group, recorder, 0)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(server.Close())
	// Output: <nil>
}
