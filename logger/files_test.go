package logger_test

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/internal/profile"
	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
)

type event struct {
	Name, Ph string
	Ts, Dur  float64
}

func readTrace(t *testing.T, path, ending string) (events []event) {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(append(data, ending...), &events))
	return events
}

func names(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestTrace(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "made", "on demand")
	t.Setenv("LOCKSTEP_TRACE", dir)
	r := newRig(t, logger.Config{})
	r.step(10 * ms)

	path := filepath.Join(dir, "rank-0.trace.json")
	unclosed := readTrace(t, path, "]")
	assert.Subset(t, unclosed, []event{
		{"process_name", "M", 0, 0}, {"step 1", "X", 0, 19000}, {"forward", "X", 0, 10000}, {"backward", "X", 10000, 3000},
		{"c", "X", 10000, 1000}, {"b", "X", 11000, 0}, {"a", "X", 11000, 2000},
		{"bucket 0", "X", 11000, 3000}, {"bucket 1", "X", 14000, 5000}, {"for buckets", "X", 13000, 6000},
	}, "a rank that is killed now has lost nothing")
	require.NoError(t, r.Close())
	r.step(ms)
	assert.Equal(t, unclosed, readTrace(t, path, ""))
}

func TestFilesStayWithinTheirBoundAndKeepTheLatestSteps(t *testing.T) {
	dir := t.TempDir()
	r := newRig(t, logger.Config{Dir: dir, MaxBytes: 40_000})
	for range 300 {
		r.step(ms)
	}
	require.NoError(t, r.Close())
	var total int64
	for _, name := range names(t, dir) {
		info, err := os.Stat(filepath.Join(dir, name))
		require.NoError(t, err)
		total += info.Size()
	}
	assert.Greater(t, total, int64(20_000))
	assert.Less(t, total, int64(44_000))
	assert.NotEmpty(t, readTrace(t, filepath.Join(dir, "rank-0.earlier.trace.json"), ""))
	assert.Contains(t, readTrace(t, filepath.Join(dir, "rank-0.trace.json"), ""), event{"step 300", "X", 2990_000, 10_000})
}

func TestAnotherRecordersFilesAreLeftAlone(t *testing.T) {
	dir := t.TempDir()
	newRig(t, logger.Config{Dir: dir})
	newRig(t, logger.Config{Dir: dir})
	assert.Equal(t, []string{"rank-0.2.steps.jsonl", "rank-0.2.trace.json", "rank-0.steps.jsonl", "rank-0.trace.json"}, names(t, dir))
}

func TestADirectoryThatCannotBeMadeIsRefused(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	_, err := logger.New(fakeGroup(t), nil, logger.Config{Dir: file}, logger.Model{})
	assert.ErrorContains(t, err, file)
}

func TestRecordingOutlivesAFailureToWrite(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "rank-0.earlier.steps.jsonl"), 0o700))
	r := newRig(t, logger.Config{Dir: dir, MaxBytes: 5000})
	for range 20 {
		r.step(ms)
	}
	assert.EqualValues(t, 20, r.Stats().Samples)
	assert.Equal(t, 1, r.logs.FilterMessage("stopped writing the trace").Len())
	assert.ErrorContains(t, r.Close(), "the trace is incomplete")
}

func readFlight(t *testing.T, dir string) (flight profile.Flight) {
	paths, err := filepath.Glob(filepath.Join(dir, "rank-0.*.flight.json"))
	require.NoError(t, err)
	require.Len(t, paths, 1)
	data, err := os.ReadFile(paths[0])
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &flight))
	return flight
}

func TestFailDumpsTheFlightRecorder(t *testing.T) {
	dir := t.TempDir()
	newRig(t, logger.Config{Dir: dir}).Fail(errors.New("out of cheese"))
	assert.Equal(t, "out of cheese", readFlight(t, dir).Error)
}

func TestDumpFailure(t *testing.T) {
	g, dir := fakeGroup(t), t.TempDir()
	require.NoError(t, g.AllReduce(t.Context(), pg.Of(make([]float32, 8)), pg.Sum))
	t.Chdir(dir)
	t.Setenv("LOCKSTEP_TRACE", "")
	require.NoError(t, logger.DumpFailure(g, io.EOF))
	assert.Empty(t, names(t, dir))

	t.Setenv("LOCKSTEP_TRACE", dir)
	require.NoError(t, logger.DumpFailure(g, io.EOF))
	flight := readFlight(t, dir)
	assert.Equal(t, "EOF", flight.Error)
	require.Len(t, flight.Calls, 1)
	call := flight.Calls[0]
	assert.Equal(t, []any{uint64(1), "allreduce float32[8] sum", int64(32), "done"}, []any{call.Seq, call.Op, call.Bytes, call.State})
	assert.ErrorIs(t, logger.DumpFailure(nil, io.EOF), pg.ErrInvalid)
}
