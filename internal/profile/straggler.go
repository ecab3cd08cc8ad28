package profile

import "time"

// A Race is the outcome of one step: the rank that worked longest, for how long, and its lead over the others.
type Race struct {
	Last       int
	Work, Lead time.Duration
}

const (
	// MinSteps is the fewest steps from which anything is concluded.
	MinSteps = 5
	// One of two equal ranks is last half the time, so a straggler must be last clearly more often.
	stragglerShare = 0.75
	stragglerLead  = 0.15
)

// Straggler returns the rank that the others keep waiting for, its median lead, and the fraction of the steps in
// which it was last. The rank is -1 unless one is last in three steps of four, by a median 15% of its work.
func Straggler(races []Race) (rank int, lead time.Duration, share float64) {
	if len(races) < MinSteps {
		return -1, 0, 0
	}
	lasts := make([]int, len(races))
	for i, race := range races {
		lasts[i] = race.Last
	}
	rank = Median(lasts) // a majority always includes the median
	var leads, works []time.Duration
	for _, race := range races {
		if race.Last == rank {
			leads, works = append(leads, race.Lead), append(works, race.Work)
		}
	}
	lead, share = Median(leads), float64(len(leads))/float64(len(races))
	if share < stragglerShare || float64(lead) < stragglerLead*float64(Median(works)) {
		return -1, 0, 0
	}
	return rank, lead, share
}
