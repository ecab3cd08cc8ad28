package logger

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/lockstep-go/lockstep/internal/profile"
)

// Begin marks the start of a forward pass. Only a pass that will synchronize counts as an iteration.
func (r *Recorder) Begin(sync bool) {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.joining {
		return
	}
	r.pass = pass{open: true, sync: sync}
	if !r.sampled(r.iteration + 1) {
		return
	}
	now := r.now()
	if r.step == nil {
		r.setStep(&profile.Step{Start: now})
	}
	r.step.Forward, r.step.Ready, r.step.Buckets = now, r.step.Ready[:0], nil
	if sync {
		r.step.Ready = slices.Grow(r.step.Ready, len(r.layout.Params))
		r.step.Buckets = make([]profile.Bucket, len(r.buckets))
	}
}

func (r *Recorder) sampled(iteration int64) bool {
	return iteration <= alwaysSampled || iteration%int64(r.config.SampleRate) == 0
}

func (r *Recorder) setStep(s *profile.Step) {
	r.step = s
	r.timing.Store(s != nil)
}

// timed runs note, under the lock, if a step is being timed.
func (r *Recorder) timed(note func(now time.Duration)) {
	if r == nil || !r.timing.Load() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.step != nil {
		note(r.now())
	}
}

// Backward marks the start of the backward pass. Without it the first Ready does.
func (r *Recorder) Backward() { r.timed(r.markBackward) }

func (r *Recorder) markBackward(now time.Duration) {
	if !r.pass.backward {
		r.pass.backward, r.step.Backward = true, now
	}
}

// Ready marks a parameter's gradient as complete.
func (r *Recorder) Ready(param int) {
	r.timed(func(now time.Duration) {
		if r.pass.open && param >= 0 && param < len(r.layout.Params) {
			r.markBackward(now)
			r.step.Ready = append(r.step.Ready, profile.Ready{Param: param, At: now})
		}
	})
}

// Launch marks a bucket as full and waiting for its turn.
func (r *Recorder) Launch(bucket int) {
	r.timedBucket(bucket, func(b *profile.Bucket, now time.Duration) {
		params := r.buckets[bucket]
		*b = profile.Bucket{Params: params, Bytes: r.layout.bytes(params), Launch: now, Start: now, Finish: now}
	})
}

// Start marks the start of a bucket's hook.
func (r *Recorder) Start(bucket int) {
	r.timedBucket(bucket, func(b *profile.Bucket, now time.Duration) { b.Start, b.Finish = now, now })
}

// Finish marks the end of a bucket's hook, which handed the group sent bytes.
func (r *Recorder) Finish(bucket int, sent int64) {
	if r == nil {
		return
	}
	r.bytesSent.Add(sent)
	r.bucketsReduced.Add(1)
	r.timedBucket(bucket, func(b *profile.Bucket, now time.Duration) { b.Sent, b.Finish = sent, now })
}

func (r *Recorder) timedBucket(bucket int, note func(*profile.Bucket, time.Duration)) {
	r.timed(func(now time.Duration) {
		if bucket >= 0 && bucket < min(len(r.step.Buckets), len(r.buckets)) {
			note(&r.step.Buckets[bucket], now)
		}
	})
}

// Block marks the start of a wait for other ranks that holds up the computation, and Unblock its end.
func (r *Recorder) Block() {
	r.timed(func(now time.Duration) {
		if !r.pass.blocking && !r.pass.computed {
			r.pass.blocking, r.pass.blockedSince = true, now
		}
	})
}

// Unblock ends what Block began.
func (r *Recorder) Unblock() {
	r.timed(func(now time.Duration) {
		if r.pass.blocking {
			r.pass.blocking = false
			r.step.Blocked = append(r.step.Blocked, profile.Span{From: r.pass.blockedSince, To: now})
		}
	})
}

// Computed marks the end of the backward pass. From here to End the rank only waits for its buckets.
func (r *Recorder) Computed() { r.timed(r.markComputed) }

func (r *Recorder) markComputed(now time.Duration) {
	r.markBackward(now)
	if !r.pass.computed {
		r.pass.computed, r.step.Computed = true, now
	}
}

// End marks the end of the pass, in which this rank left the listed parameters unused.
func (r *Recorder) End(unused []int) {
	if r == nil || !r.end(unused) {
		return
	}
	r.publish(zap.InfoLevel, "runtime statistics")
}

// end reports whether it completed a timed step.
func (r *Recorder) end(unused []int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.pass.open {
		return false
	}
	step, sync := r.step, r.pass.sync
	if step != nil {
		step.End = r.now()
		r.markComputed(step.End)
	}
	r.pass = pass{}
	if !sync {
		if step != nil {
			step.Accumulated = append(step.Accumulated, profile.Span{From: step.Forward, To: step.End})
		}
		return false
	}
	r.iteration++
	reduced := r.bucketsReduced.Load()
	r.lastReduced, r.stepsBase = reduced-r.stepsBase, reduced
	r.unusedBytes = r.layout.bytes(unused)
	if step != nil {
		r.complete(step)
	} else if r.work.Load() != 0 {
		r.work.Store(0)
	}
	if r.sampled(r.iteration + 1) {
		r.setStep(&profile.Step{Start: r.now()})
	} else if step != nil {
		r.setStep(nil)
	}
	return step != nil
}

func (r *Recorder) complete(step *profile.Step) {
	step.Iteration = r.iteration
	step.Buckets = slices.DeleteFunc(step.Buckets, func(b profile.Bucket) bool { return b.Params == nil })
	r.work.Store(int64(step.Work()))
	r.add(step)
	if r.files != nil {
		r.checkWrite(r.files.write(step))
	}
}

// Work returns how long this rank was busy with its own affairs in the step that ended last: the solver, its data,
// forward and backward, but no wait for another rank. It is zero if that step was not timed.
func (r *Recorder) Work() time.Duration {
	if r == nil {
		return 0
	}
	return time.Duration(r.work.Load())
}

// Compare takes every rank's Work, to learn whom the others wait for. Call it once in each step that synchronizes,
// also while joining. It keeps no part of work.
func (r *Recorder) Compare(work []time.Duration) {
	if r == nil || len(work) != r.group.Size() {
		return
	}
	r.rounds.Add(1)
	if late, ok := profile.Late(work); ok {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.late.add(late)
	}
}
