package logger

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/lockstep-go/lockstep/internal/profile"
	"github.com/lockstep-go/lockstep/pg"
)

// publish logs all that is known, under PyTorch's keys where it has them.
func (r *Recorder) publish(level zapcore.Level, message string) {
	entry := r.log.Check(level, message)
	if entry == nil {
		return
	}
	r.mu.Lock()
	s, last := r.stats(), r.last
	r.mu.Unlock()
	fields := append(s.constructionFields(), r.environmentFields()...)
	fields = append(fields, s.eventFields()...)
	if s.Samples > 0 {
		fields = slices.Concat(fields, s.timerFields(), s.stepFields(), r.instantFields(&last))
	}
	entry.Write(fields...)
}

func (s *Stats) constructionFields() []zap.Field {
	var total int64
	var types []string
	for _, p := range s.Layout.Params {
		total += p.Bytes
		if name := torchType(p.DType); !slices.Contains(types, name) {
			types = append(types, name)
		}
	}
	return []zap.Field{
		zap.Int("rank", s.Rank),
		zap.Int("world_size", s.Size),
		zap.Int64("iteration", s.Iteration),
		zap.String("backend_name", s.Backend),
		zap.String("module_name", s.Model.Name),
		zap.String("blas", s.Model.BLAS),
		zap.String("comm_hook", s.Layout.Hook),
		zap.String("dtypes", strings.Join(types, ", ")),
		zap.Int("num_parameter_tensors", len(s.Layout.Params)),
		zap.Int64("total_parameter_size_bytes", total),
		zap.Int("bucket_cap_bytes", s.Layout.BucketBytes),
		zap.Int("first_bucket_cap_bytes", s.Layout.FirstBucketBytes),
		zap.String("bucket_sizes", list(s.Layout.Buckets, ", ", s.Layout.bytes)),
		flag("broadcast_buffers", s.Model.BroadcastBuffers),
		flag("has_sync_bn", s.Model.SyncBatchNorm),
		flag("find_unused_parameters", s.Layout.FindUnused),
		flag("static_graph", s.Layout.StaticGraph),
		flag("gradient_as_bucket_view", true),
	}
}

func (r *Recorder) environmentFields() []zap.Field {
	variable := func(name string) zap.Field {
		return zap.String(strings.ToLower(name), cmp.Or(os.Getenv(name), "N/A"))
	}
	return []zap.Field{
		variable("MASTER_ADDR"), variable("MASTER_PORT"), variable("CUDA_VISIBLE_DEVICES"),
		zap.String("torch_distributed_debug", strings.ToUpper(r.group.Debug().String())),
		zap.Int("sample_rate", r.config.SampleRate),
	}
}

// eventFields holds the keys that appear only once something has happened.
func (s *Stats) eventFields() (fields []zap.Field) {
	if s.Rebuilt != nil {
		buckets := make([]string, len(s.Rebuilt))
		for i, params := range s.Rebuilt {
			buckets[i] = list(params, " ", func(p int) int64 { return int64(p) })
		}
		fields = append(fields,
			zap.String("rebuilt_bucket_sizes", list(s.Rebuilt, ", ", s.Layout.bytes)),
			zap.String("rebuilt_per_bucket_param_indices", strings.Join(buckets, ", ")))
	}
	if s.Joins > 0 {
		fields = append(fields, flag("join_uneven_inputs", true))
	}
	if len(s.Stragglers) > 0 {
		fields = append(fields,
			zap.String("straggler_ranks", list(s.Stragglers, ", ", func(s Straggler) int64 { return int64(s.Rank) })),
			zap.String("straggler_lag_times", list(s.Stragglers, ", ", func(s Straggler) int64 { return int64(s.Lag) })))
	}
	if s.Error != "" {
		fields = append(fields, flag("has_error", true), zap.String("error", s.Error))
	}
	return fields
}

func (s *Stats) timerFields() (fields []zap.Field) {
	add := func(key string, t Timer) {
		fields = append(fields, nanoseconds(key, t.Last), nanoseconds("avg_"+key, t.Mean),
			nanoseconds("p50_"+key, t.P50), nanoseconds("p90_"+key, t.P90), nanoseconds("p99_"+key, t.P99))
	}
	add("step_time", s.Step)
	add("forward_compute_time", s.Forward)
	add("backward_compute_time", s.Backward)
	add("backward_comm_time", s.Comm)
	add("backward_compute_comm_overlap_time", s.Overlap)
	add("exposed_comm_time", s.Exposed)
	return fields
}

func (s *Stats) stepFields() []zap.Field {
	return []zap.Field{
		flag("has_rebuilt_buckets", s.Rebuilt != nil),
		zap.Int("num_buckets_reduced", s.BucketsReduced),
		zap.Int64("unused_parameter_size", s.UnusedBytes),
		zap.Int64("total_bytes_sent", s.BytesSent),
		zap.String("prev_iteration_grad_ready_order_indices", list(s.Gradients, ", ", func(g Gradient) int64 { return int64(g.Param) })),
		zap.String("grad_ready_times", list(s.Gradients, ", ", func(g Gradient) int64 { return int64(g.Ready) })),
		zap.String("bucket_wait_times", list(s.Buckets, ", ", func(b Bucket) int64 { return int64(b.Wait) })),
		zap.String("bucket_transfer_times", list(s.Buckets, ", ", func(b Bucket) int64 { return int64(b.Transfer) })),
		zap.String("bucket_bytes", list(s.Buckets, ", ", func(b Bucket) int64 { return b.Bytes })),
		zap.String("bucket_bytes_sent", list(s.Buckets, ", ", func(b Bucket) int64 { return b.Sent })),
	}
}

func (r *Recorder) instantFields(s *profile.Step) []zap.Field {
	instant := func(key string, at time.Duration) zap.Field { return zap.Int64(key, r.origin.Add(at).UnixNano()) }
	return []zap.Field{
		instant("forward_compute_time_start", s.Forward),
		instant("backward_compute_time_start", s.Backward),
		instant("backward_compute_time_end", s.Computed),
		instant("backward_comm_time_start", s.Comm().From),
		instant("backward_comm_time_end", s.Comm().To),
	}
}

// nanoseconds is an integer whatever the encoder makes of durations.
func nanoseconds(key string, d time.Duration) zap.Field { return zap.Int64(key, int64(d)) }

func flag(key string, set bool) zap.Field {
	if set {
		return zap.Int(key, 1)
	}
	return zap.Int(key, 0)
}

func list[T any](items []T, separator string, number func(T) int64) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = strconv.FormatInt(number(item), 10)
	}
	return strings.Join(words, separator)
}

func torchType(t pg.DType) string {
	switch t {
	case pg.Float32:
		return "float"
	case pg.Float64:
		return "double"
	}
	return t.String()
}
