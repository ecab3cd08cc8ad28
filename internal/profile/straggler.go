package profile

import (
	"math"
	"time"
)

const (
	// MinSteps is the fewest steps from which anything is concluded.
	MinSteps = 8
	// lateness is the part of its work by which a rank must trail the median rank to be late in a step.
	lateness = 0.1
	// One of two equal ranks is behind half the time, so a straggler must be late clearly more often.
	stragglerShare = 0.75
	// Noise can keep a slow rank below that share. Half the steps then do, if chance would have to be this many
	// standard deviations off to make it late so much more often than the median rank.
	beyondChance = 3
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

// Stragglers takes Late's result for each of some steps of so many ranks, and returns the ranks that keep being
// late, with their median lag.
func Stragglers(steps [][]Lag, ranks int) (stragglers []Lag) {
	if len(steps) < MinSteps {
		return nil
	}
	lags, counts := make([][]time.Duration, ranks), make([]float64, ranks)
	for _, late := range steps {
		for _, lag := range late {
			lags[lag.Rank] = append(lags[lag.Rank], lag.By)
			counts[lag.Rank]++
		}
	}
	usual := Median(counts)
	for rank, count := range counts {
		share := count / float64(len(steps))
		if share >= stragglerShare || share >= 0.5 && count-usual >= beyondChance*math.Sqrt(count+usual) {
			stragglers = append(stragglers, Lag{rank, Median(lags[rank])})
		}
	}
	return stragglers
}
