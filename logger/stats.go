package logger

import (
	"slices"
	"time"

	"github.com/lockstep-go/lockstep/internal/profile"
)

// Percentiles and stragglers are taken over this many of the latest timed steps.
const windowLength = 256

// Stats is a snapshot of a Recorder. It shares no memory with it.
type Stats struct {
	Rank    int    `json:"rank"`
	Size    int    `json:"world_size"`
	Backend string `json:"backend"`
	Model   Model  `json:"model"`
	// Layout is as it was at construction.
	Layout Layout `json:"layout"`
	// Rebuilt lists each bucket's parameters after a rebuild, and is nil before.
	Rebuilt [][]int `json:"rebuilt"`

	// Iteration counts the steps that synchronized, also those served while joining; Samples, those that were timed.
	Iteration int64 `json:"iteration"`
	Samples   int64 `json:"samples"`
	// BytesSent is all that the hooks have handed the group, in every step.
	BytesSent int64 `json:"bytes_sent"`
	// BucketsReduced and UnusedBytes describe the latest step.
	BucketsReduced int   `json:"buckets_reduced"`
	UnusedBytes    int64 `json:"unused_bytes"`
	// Joins counts the times that this rank has run out of data and joined.
	Joins int `json:"joins"`
	// Error is the text of the first failure.
	Error string `json:"error,omitempty"`

	// Step runs from the end of one step to the end of the next, so it includes the solver and the loading of data.
	Step     Timer `json:"step"`
	Forward  Timer `json:"forward"`
	Backward Timer `json:"backward"`
	// Comm runs from the first bucket's launch to the last one's finish; Overlap is its part inside Backward.
	Comm    Timer `json:"comm"`
	Overlap Timer `json:"overlap"`
	// Exposed is the communication that was not hidden: all the time in which the rank only waited.
	Exposed Timer `json:"exposed"`

	// Gradients, in the order in which they became ready, and Buckets describe the latest timed step.
	Gradients []Gradient `json:"gradients"`
	Buckets   []Bucket   `json:"buckets"`
	// Stragglers are the ranks that the others keep waiting for.
	Stragglers []Straggler `json:"stragglers"`
}

// A Timer sums up one duration. Total and Mean cover all timed steps, and the percentiles the latest 256.
type Timer struct {
	Last  time.Duration `json:"last_ns"`
	Total time.Duration `json:"total_ns"`
	Mean  time.Duration `json:"mean_ns"`
	P50   time.Duration `json:"p50_ns"`
	P90   time.Duration `json:"p90_ns"`
	P99   time.Duration `json:"p99_ns"`
}

// A Gradient says how long after the start of the backward pass the gradient of Layout.Params[Param] was ready.
type Gradient struct {
	Param int           `json:"param"`
	Ready time.Duration `json:"ready_ns"`
}

// A Bucket describes one bucket in one step.
type Bucket struct {
	// Bytes is its size, and Sent what its hook handed the group.
	Bytes int64 `json:"bytes"`
	Sent  int64 `json:"sent"`
	// Wait is the time from being full to its turn. Transfer is the time in its hook, waits for late ranks included.
	Wait     time.Duration `json:"wait_ns"`
	Transfer time.Duration `json:"transfer_ns"`
}

// A Straggler is a rank that trailed the median rank by a tenth of its own work in most timed steps.
type Straggler struct {
	Rank int `json:"rank"`
	// Lag is how much longer it works in a step.
	Lag time.Duration `json:"lag_ns"`
}

// tally is what a Recorder has learnt so far.
type tally struct {
	layout                   Layout
	buckets                  [][]int
	rebuilt, joining, failed bool
	failure                  string
	joins                    int
	iteration, samples       int64
	lastReduced, unusedBytes int64
	last                     profile.Step
	late                     window[[]profile.Lag]
	timers                   struct{ step, forward, backward, comm, overlap, exposed series }
}

func (t *tally) add(s *profile.Step) {
	t.samples++
	t.last = *s
	t.timers.step.add(s.End - s.Start)
	t.timers.forward.add(s.Backward - s.Forward)
	t.timers.backward.add(s.Computed - s.Backward)
	t.timers.comm.add(s.Comm().Length())
	t.timers.overlap.add(s.Overlap())
	t.timers.exposed.add(s.Exposed())
}

// Stats returns the statistics so far. It is local, and may be called at any time from any goroutine.
func (r *Recorder) Stats() Stats {
	if r == nil {
		return Stats{}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats()
}

func (r *Recorder) stats() Stats {
	t := &r.timers
	s := Stats{
		Rank: r.group.Rank(), Size: r.group.Size(), Backend: r.group.BackendName(), Model: r.model, Layout: r.layout,
		Iteration: r.iteration, Samples: r.samples, BytesSent: r.bytesSent.Load(),
		BucketsReduced: int(r.lastReduced), UnusedBytes: r.unusedBytes, Joins: r.joins, Error: r.failure,
		Step: t.step.timer(), Forward: t.forward.timer(), Backward: t.backward.timer(),
		Comm: t.comm.timer(), Overlap: t.overlap.timer(), Exposed: t.exposed.timer(),
	}
	s.Layout.Params, s.Layout.Buckets = slices.Clone(s.Layout.Params), cloneBuckets(s.Layout.Buckets)
	if r.rebuilt {
		s.Rebuilt = cloneBuckets(r.buckets)
	}
	for _, ready := range r.last.Ready {
		s.Gradients = append(s.Gradients, Gradient{ready.Param, ready.At - r.last.Backward})
	}
	for _, b := range r.last.Buckets {
		s.Buckets = append(s.Buckets, Bucket{Bytes: b.Bytes, Sent: b.Sent, Wait: b.Start - b.Launch, Transfer: b.Finish - b.Start})
	}
	for _, lag := range profile.Stragglers(r.late.values, s.Size) {
		s.Stragglers = append(s.Stragglers, Straggler{lag.Rank, lag.By})
	}
	return s
}

// window keeps the latest values, in no particular order.
type window[T any] struct {
	values []T
	count  int64
}

// add returns the value that had to make room, if any.
func (w *window[T]) add(value T) (oldest T, full bool) {
	if full = len(w.values) == windowLength; full {
		oldest, w.values[w.count%windowLength] = w.values[w.count%windowLength], value
	} else {
		w.values = append(w.values, value)
	}
	w.count++
	return oldest, full
}

type series struct {
	recent    window[time.Duration]
	sorted    []time.Duration // the same values; sorting for each line of the log would double its cost
	last, sum time.Duration
}

func (s *series) add(d time.Duration) {
	if oldest, full := s.recent.add(d); full {
		i, _ := slices.BinarySearch(s.sorted, oldest)
		s.sorted = slices.Delete(s.sorted, i, i+1)
	}
	i, _ := slices.BinarySearch(s.sorted, d)
	s.sorted = slices.Insert(s.sorted, i, d)
	s.last, s.sum = d, s.sum+d
}

func (s *series) timer() Timer {
	if s.recent.count == 0 {
		return Timer{}
	}
	at := func(percent int) time.Duration { return s.sorted[(percent*len(s.sorted)-1)/100] }
	return Timer{Last: s.last, Total: s.sum, Mean: s.sum / time.Duration(s.recent.count), P50: at(50), P90: at(90), P99: at(99)}
}
