package logger_test

import (
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
)

type torchCase struct {
	Name             string            `json:"name"`
	ConstructionKeys []string          `json:"keys_at_construction"`
	Ints             map[string]int64  `json:"ints_map"`
	Strings          map[string]string `json:"strs_map"`
}

// meaningless reports whether a key is about Gloo or about a module's devices.
func meaningless(key string) bool {
	return strings.HasPrefix(key, "gloo_") || slices.Contains([]string{"device_ids", "output_device", "is_multi_device_module"}, key)
}

// ours reports whether a key's value depends on the clock, the environment or the library.
func ours(key string) bool {
	return strings.Contains(key, "_time") || slices.Contains([]string{
		"backend_name", "gradient_as_bucket_view", "master_addr", "master_port", "cuda_visible_devices", "torch_distributed_debug",
	}, key)
}

// replay records the run that PyTorch logged.
func (c torchCase) replay(t *testing.T) []observer.LoggedEntry {
	layout := logger.Layout{
		BucketBytes: int(c.Ints["bucket_cap_bytes"]), Hook: c.Strings["comm_hook"], Buckets: [][]int{nil},
		FindUnused: c.Ints["find_unused_parameters"] == 1, StaticGraph: c.Ints["static_graph"] == 1,
	}
	var unused []int
	for i, bytes := range []int64{512, 64, 1024, 64, 256, 16, 128, 16, 128, 16}[:c.Ints["num_parameter_tensors"]] {
		layout.Params = append(layout.Params, logger.Param{DType: pg.Float32, Bytes: bytes})
		layout.Buckets[0] = append(layout.Buckets[0], i)
		if i > 5 {
			unused = append(unused, i)
		}
	}
	core, logs := observer.New(zap.InfoLevel)
	r, err := logger.New(fakeGroup(t), zap.New(core), logger.Config{SampleRate: 1}, logger.Model{Name: "MLP", BroadcastBuffers: true})
	require.NoError(t, err)
	r.Construct(layout)
	if text, ok := c.Strings["rebuilt_per_bucket_param_indices"]; ok {
		layout.Buckets = nil
		for bucket := range strings.SplitSeq(text, ", ") {
			var params []int
			for word := range strings.FieldsSeq(bucket) {
				p, err := strconv.Atoi(word)
				require.NoError(t, err)
				params = append(params, p)
			}
			layout.Buckets = append(layout.Buckets, params)
		}
		r.Rebuild(layout.Buckets)
	}
	for range c.Ints["iteration"] {
		r.Begin(true)
		for p := range 6 {
			r.Ready(5 - p)
		}
		for b := range layout.Buckets {
			r.Launch(b)
			r.Finish(b, 0)
		}
		r.End(unused)
	}
	return logs.All()
}

func TestPyTorchsKeys(t *testing.T) {
	data, err := os.ReadFile("testdata/logging_data.json")
	require.NoError(t, err)
	var reference struct{ Cases []torchCase }
	require.NoError(t, json.Unmarshal(data, &reference))
	require.Len(t, reference.Cases, 4)
	for _, c := range reference.Cases {
		t.Run(c.Name, func(t *testing.T) {
			lines := c.replay(t)
			construction, last := lines[0].ContextMap(), lines[len(lines)-1].ContextMap()
			for _, key := range slices.DeleteFunc(c.ConstructionKeys, meaningless) {
				assert.Contains(t, construction, key)
			}
			check := func(key string, want any) {
				if ours(key) {
					assert.IsType(t, want, last[key], key)
				} else if !meaningless(key) {
					assert.Equal(t, want, last[key], key)
				}
			}
			for key, want := range c.Ints {
				check(key, want)
			}
			for key, want := range c.Strings {
				check(key, want)
			}
		})
	}
}
