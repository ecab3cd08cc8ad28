package logger_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/lockstep-go/lockstep/internal/profile/profiletest"
	"github.com/lockstep-go/lockstep/logger"
)

// playStep makes all the calls of one step.
func playStep(r *logger.Recorder, layout logger.Layout) {
	r.Begin(true)
	work := [2]time.Duration{r.Work(), r.Work()}
	r.Compare(work[:])
	r.Backward()
	for b, params := range layout.Buckets {
		for _, p := range params {
			r.Ready(p)
		}
		r.Launch(b)
		r.Start(b)
		r.Finish(b, 1<<20)
	}
	r.Computed()
	r.End(nil)
}

// BenchmarkStep measures what recording adds to a step of 16 parameters in 8 buckets.
func BenchmarkStep(b *testing.B) {
	encoder := zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig())
	layout := profiletest.Healthy(2).Layout
	for _, c := range []struct {
		name   string
		log    *zap.Logger
		config logger.Config
	}{
		{name: "default"},
		{name: "logging", log: zap.New(zapcore.NewCore(encoder, zapcore.AddSync(io.Discard), zap.InfoLevel))},
		{name: "every-step", config: logger.Config{SampleRate: 1}},
		{name: "tracing", config: logger.Config{Dir: b.TempDir()}},
	} {
		b.Run(c.name, func(b *testing.B) {
			r, err := logger.New(fakeGroup(b), c.log, c.config, logger.Model{})
			require.NoError(b, err)
			r.Construct(layout)
			b.ReportAllocs()
			for b.Loop() {
				playStep(r, layout)
			}
			require.NoError(b, r.Close())
		})
	}
}
