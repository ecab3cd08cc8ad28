package logger

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/lockstep-go/lockstep/pg"
)

const (
	traceVariable     = "LOCKSTEP_TRACE"
	defaultSampleRate = 100
	defaultMaxBytes   = 64 << 20
	// Iterations up to this one are timed at any sample rate.
	alwaysSampled = 10
)

// Config says what a Recorder times and writes. Give all ranks the same SampleRate, or only the steps that
// they all time can be compared.
type Config struct {
	// SampleRate times steps 1 to 10 and then each multiple of it. Zero means 100, or 1 if files are written.
	SampleRate int
	// Dir is where the rank writes its timed steps, a Chrome trace of them and, on failure, its flight recorder.
	// It is created if need be. Empty means LOCKSTEP_TRACE, and if that is empty too, no files.
	Dir string
	// MaxBytes bounds the steps and the trace together, to within two steps and the files' headers;
	// the oldest steps give way. Zero means 64 MiB.
	MaxBytes int64
	// Now is the clock, which must be safe for concurrent use. Nil means time.Now.
	Now func() time.Time `json:"-"`
}

func (c Config) withDefaults() (Config, error) {
	if c.SampleRate < 0 {
		return c, fmt.Errorf("logger: %w: SampleRate is %d, and must not be negative", pg.ErrInvalid, c.SampleRate)
	}
	if c.MaxBytes < 0 {
		return c, fmt.Errorf("logger: %w: MaxBytes is %d, and must not be negative", pg.ErrInvalid, c.MaxBytes)
	}
	c.Dir = cmp.Or(c.Dir, os.Getenv(traceVariable))
	if c.Dir != "" {
		c.SampleRate = cmp.Or(c.SampleRate, 1)
	}
	c.SampleRate = cmp.Or(c.SampleRate, defaultSampleRate)
	c.MaxBytes = cmp.Or(c.MaxBytes, defaultMaxBytes)
	if c.Now == nil {
		c.Now = time.Now
	}
	return c, nil
}

// Model is the construction data that the model's wrapper knows.
type Model struct {
	Name string `json:"name"`
	// BLAS names the implementation of matrix products. One that starts with "gonum" is taken to be pure Go.
	BLAS             string `json:"blas"`
	BroadcastBuffers bool   `json:"broadcast_buffers"`
	SyncBatchNorm    bool   `json:"sync_batch_norm"`
	// Dynamic says that the gradients are computed before Begin, so that the passes' time shows between steps.
	Dynamic bool `json:"dynamic"`
}

// Layout is the construction data that the reducer knows.
type Layout struct {
	Params []Param `json:"params"`
	// Buckets lists each bucket's indices into Params, in the order of launch.
	Buckets          [][]int `json:"buckets"`
	BucketBytes      int     `json:"bucket_bytes"`
	FirstBucketBytes int     `json:"first_bucket_bytes"`
	Hook             string  `json:"hook"`
	FindUnused       bool    `json:"find_unused"`
	StaticGraph      bool    `json:"static_graph"`
}

// A Param is one of the model's parameters.
type Param struct {
	Name  string   `json:"name"`
	DType pg.DType `json:"dtype"`
	Bytes int64    `json:"bytes"`
}

// bytes adds up the parameters at the given indices.
func (l *Layout) bytes(indices []int) (total int64) {
	for _, i := range indices {
		if i >= 0 && i < len(l.Params) {
			total += l.Params[i].Bytes
		}
	}
	return total
}

func cloneBuckets(buckets [][]int) [][]int {
	clone := make([][]int, len(buckets))
	for i, params := range buckets {
		clone[i] = append([]int{}, params...)
	}
	return clone
}
