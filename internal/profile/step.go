package profile

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// Length returns how long the span lasts.
func (s Span) Length() time.Duration { return s.To - s.From }

// overlap returns how much of s the spans cover. They must not overlap each other.
func (s Span) overlap(spans []Span) (total time.Duration) {
	for _, other := range spans {
		total += max(0, min(s.To, other.To)-max(s.From, other.From))
	}
	return total
}

// Comm returns the span from the first bucket's launch to the last one's finish.
func (s *Step) Comm() Span {
	if len(s.Buckets) == 0 {
		return Span{s.Computed, s.Computed}
	}
	comm := Span{s.Buckets[0].Launch, s.Buckets[0].Finish}
	for _, b := range s.Buckets {
		comm = Span{min(comm.From, b.Launch), max(comm.To, b.Finish)}
	}
	return comm
}

// Overlap returns how much of Comm lies inside the backward pass.
func (s *Step) Overlap() time.Duration {
	return s.Comm().overlap([]Span{{s.Backward, s.Computed}})
}

// Exposed returns the time in which the rank did nothing but communicate or wait for the others.
func (s *Step) Exposed() time.Duration { return s.End - s.Start - s.Work() }

// Work returns the time that the rank spent on its own affairs. It is a difference of readings of one clock,
// so it can be compared between hosts.
func (s *Step) Work() time.Duration { return s.Own(Span{s.Start, s.Computed}) }

// Own returns the part of a span in which the rank was not blocked.
func (s *Step) Own(span Span) time.Duration { return span.Length() - span.overlap(s.Blocked) }

// Percentile returns the smallest value that at least the fraction p of the values do not exceed, or zero
// if there are none.
func Percentile[T cmp.Ordered](values []T, p float64) (value T) {
	if len(values) == 0 {
		return value
	}
	sorted := slices.Sorted(slices.Values(values))
	return sorted[max(0, int(math.Ceil(p*float64(len(sorted))))-1)]
}

// Median returns the middle value, or the lower of the two middle ones.
func Median[T cmp.Ordered](values []T) T { return Percentile(values, 0.5) }

// Last takes each rank's Work in one step, zero where unknown, and returns the rank that took longest and its lead
// over the median of the others. It returns false if fewer than two ranks are known.
func Last(work []time.Duration) (rank int, lead time.Duration, ok bool) {
	var known []time.Duration
	for r, w := range work {
		if w > 0 {
			known = append(known, w)
		}
		if w > work[rank] {
			rank = r
		}
	}
	if len(known) < 2 {
		return 0, 0, false
	}
	slices.Sort(known)
	return rank, work[rank] - known[(len(known)-1)/2], true
}
