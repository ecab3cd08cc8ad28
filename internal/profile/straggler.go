package profile

import (
	"maps"
	"slices"
	"time"
)

const (
	// MinSteps is the fewest steps from which anything is concluded.
	MinSteps = 8
	// lateness is the part of its work by which a rank must trail the median rank to be late in a step.
	lateness = 0.1
	// One of two equal ranks is behind half the time, so a straggler must be late clearly more often.
	stragglerShare = 0.75
)

// A Lag is how much longer a rank works than the median rank.
type Lag struct {
	Rank int
	By   time.Duration
}

// Late takes each rank's Work in one step, zero where unknown, and returns the ranks that were late.
// It returns false if fewer than two ranks are known.
func Late(work []time.Duration) (late []Lag, ok bool) {
	var known []time.Duration
	for _, w := range work {
		if w > 0 {
			known = append(known, w)
		}
	}
	usual := Median(known)
	for rank, w := range work {
		if w > 0 && float64(w-usual) >= lateness*float64(w) {
			late = append(late, Lag{rank, w - usual})
		}
	}
	return late, len(known) > 1
}

// Stragglers takes Late's result for each of some steps, and returns the ranks that were late in three steps
// of four, with their median lag.
func Stragglers(steps [][]Lag) (stragglers []Lag) {
	if len(steps) < MinSteps {
		return nil
	}
	lags := map[int][]time.Duration{}
	for _, late := range steps {
		for _, lag := range late {
			lags[lag.Rank] = append(lags[lag.Rank], lag.By)
		}
	}
	for _, rank := range slices.Sorted(maps.Keys(lags)) {
		if float64(len(lags[rank])) >= stragglerShare*float64(len(steps)) {
			stragglers = append(stragglers, Lag{rank, Median(lags[rank])})
		}
	}
	return stragglers
}
