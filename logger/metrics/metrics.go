// Package metrics gives a Recorder's statistics to Prometheus. Only programs that import it link the Prometheus client.
package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/lockstep-go/lockstep/logger"
)

type collector struct {
	recorder *logger.Recorder

	steps, sent, joins, unused, failed, phase    *prometheus.Desc
	bucketBytes, bucketSent, wait, transfer, lag *prometheus.Desc
}

// NewCollector returns a collector that reads r at each scrape. Its metrics start with "lockstep_" and carry the labels
// "rank" and "model". Give models of one name each a further label, with prometheus.WrapRegistererWith.
func NewCollector(r *logger.Recorder) prometheus.Collector {
	s := r.Stats()
	constant := prometheus.Labels{"rank": strconv.Itoa(s.Rank), "model": strings.ToValidUTF8(s.Model.Name, "?")}
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("lockstep_"+name, help, labels, constant)
	}
	return &collector{
		recorder:    r,
		steps:       describe("steps_total", "Steps that synchronized."),
		sent:        describe("sent_bytes_total", "Bytes that the hooks handed the group."),
		joins:       describe("joins_total", "Times that this rank ran out of data and joined."),
		unused:      describe("unused_bytes", "Size of the parameters that the latest step left unused."),
		failed:      describe("failed", "1 once a step has failed."),
		phase:       describe("phase_seconds", "Time in each phase of the timed steps.", "phase"),
		bucketBytes: describe("bucket_bytes", "Size of each bucket.", "bucket"),
		bucketSent:  describe("bucket_sent_bytes", "Bytes that each bucket's hook sent in the latest timed step.", "bucket"),
		wait:        describe("bucket_wait_seconds", "Time that each bucket waited for its turn in the latest timed step.", "bucket"),
		transfer:    describe("bucket_transfer_seconds", "Time in each bucket's hook in the latest timed step.", "bucket"),
		lag:         describe("straggler_lag_seconds", "How much longer than the others each straggler works in a step.", "straggler"),
	}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{
		c.steps, c.sent, c.joins, c.unused, c.failed, c.phase, c.bucketBytes, c.bucketSent, c.wait, c.transfer, c.lag,
	} {
		out <- d
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	s := c.recorder.Stats()
	counter := func(d *prometheus.Desc, value int64) {
		out <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(value))
	}
	gauge := func(d *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, value, labels...)
	}
	counter(c.steps, s.Iteration)
	counter(c.sent, s.BytesSent)
	counter(c.joins, int64(s.Joins))
	gauge(c.unused, float64(s.UnusedBytes))
	if s.Error == "" {
		gauge(c.failed, 0)
	} else {
		gauge(c.failed, 1)
	}
	for phase, t := range map[string]logger.Timer{
		"step": s.Step, "forward": s.Forward, "backward": s.Backward, "comm": s.Comm, "overlap": s.Overlap, "exposed": s.Exposed,
	} {
		quantiles := map[float64]float64{0.5: t.P50.Seconds(), 0.9: t.P90.Seconds(), 0.99: t.P99.Seconds()}
		out <- prometheus.MustNewConstSummary(c.phase, uint64(s.Samples), t.Total.Seconds(), quantiles, phase)
	}
	for i, b := range s.Buckets {
		index := strconv.Itoa(i)
		gauge(c.bucketBytes, float64(b.Bytes), index)
		gauge(c.bucketSent, float64(b.Sent), index)
		gauge(c.wait, b.Wait.Seconds(), index)
		gauge(c.transfer, b.Transfer.Seconds(), index)
	}
	for _, straggler := range s.Stragglers {
		gauge(c.lag, straggler.Lag.Seconds(), strconv.Itoa(straggler.Rank))
	}
}
