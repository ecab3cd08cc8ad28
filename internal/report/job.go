package report

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/lockstep-go/lockstep/internal/profile"
)

// The first steps run with cold caches and before the buckets are rebuilt.
const warmUp = 2

// A Job is the analysis of one model on one group. Its durations are medians over the steps that were compared.
type Job struct {
	profile.Header
	// Missing lists the ranks without a timed step.
	Missing []int
	// Steps counts the steps that were compared.
	Steps int
	// Step, P90 and P99 describe the length of a step.
	Step, P90, P99 time.Duration
	// Unhidden is the communication that even the last rank to arrive has to sit through.
	Unhidden time.Duration
	// Waiting is what the others wait on top of that, on average.
	Waiting    time.Duration
	Ranks      []Rank
	Buckets    []Bucket
	Stragglers []profile.Lag
	Advice     []Advice

	recordings []*recording
	rounds     []round
}

// A Rank is the breakdown of one rank's step.
type Rank struct {
	Rank int
	Host string
	// Between covers the solver and the loading of data; Accumulate, the passes without communication.
	Between, Accumulate, Forward, Backward time.Duration
	Unhidden, Waiting                      time.Duration
	// Late is the fraction of the steps in which the rank was late.
	Late      float64
	Straggler bool
}

// Compute returns the time in forward and backward passes.
func (r Rank) Compute() time.Duration { return r.Accumulate + r.Forward + r.Backward }

// A Bucket sums up one bucket.
type Bucket struct {
	Params      []profile.Param
	Bytes, Sent int64
	// Full is how far the backward pass has come when the bucket is launched, from 0 to 1.
	Full float64
	// Wait, for the turn, and Transfer are those of the last rank to arrive, so they hold no wait for a later one.
	Wait, Transfer time.Duration
}

// A round is one iteration on each of a job's recordings, nil where it was not timed.
type round []*profile.Step

// each measures the steps of a round.
func each[T any](r round, measure func(*profile.Step) T) []T { return measureAll(r.steps(), measure) }

func (r round) steps() []*profile.Step {
	return slices.DeleteFunc(slices.Clone(r), func(s *profile.Step) bool { return s == nil })
}

func (r round) ranks() int { return len(r.steps()) }

func (r round) length() time.Duration {
	return profile.Median(each(r, func(s *profile.Step) time.Duration { return s.End - s.Start }))
}

func (r round) unhidden() time.Duration { return slices.Min(each(r, (*profile.Step).Exposed)) }

// transfer returns the shortest time that any rank spent in a bucket's hook: the rest of the others' is waiting.
func (r round) transfer(bucket int) time.Duration {
	return slices.Min(each(r, func(s *profile.Step) time.Duration {
		if bucket >= len(s.Buckets) {
			return math.MaxInt64
		}
		return s.Buckets[bucket].Finish - s.Buckets[bucket].Start
	}))
}

// last returns the step of the rank that arrived last, which is the one that waited least.
func (r round) last() *profile.Step {
	return slices.MinFunc(r.steps(), func(a, b *profile.Step) int { return cmp.Compare(a.Exposed(), b.Exposed()) })
}

func median[T any, V cmp.Ordered](items []T, measure func(T) V) V {
	return profile.Median(measureAll(items, measure))
}

func measureAll[T, V any](items []T, measure func(T) V) []V {
	values := make([]V, len(items))
	for i, item := range items {
		values[i] = measure(item)
	}
	return values
}

func analyse(recordings []*recording) *Job {
	j := &Job{Header: recordings[0].Header}
	j.recordings = slices.DeleteFunc(recordings, func(rec *recording) bool { return len(rec.steps) == 0 })
	j.Missing = absent(j.Size, measureAll(j.recordings, func(rec *recording) int { return rec.Rank }))
	j.rounds = match(j.recordings)
	if j.Steps = len(j.rounds); j.Steps == 0 {
		return j
	}
	lengths := measureAll(j.rounds, round.length)
	j.Step, j.P90, j.P99 = profile.Median(lengths), profile.Percentile(lengths, 0.9), profile.Percentile(lengths, 0.99)
	j.Unhidden = median(j.rounds, round.unhidden)
	j.Waiting = median(j.rounds, func(r round) time.Duration {
		exposed := each(r, (*profile.Step).Exposed)
		n := time.Duration(len(exposed))
		return (sum(exposed) - n*slices.Min(exposed)) / max(1, n-1)
	})
	j.breakDown()
	j.findStragglers()
	j.sumUpBuckets()
	j.Advice = j.advise()
	return j
}

// absent returns the ranks below size that are not in the sorted list.
func absent(size int, present []int) (missing []int) {
	for rank := range size {
		if _, found := slices.BinarySearch(present, rank); !found {
			missing = append(missing, rank)
		}
	}
	return missing
}

// match lines the ranks' steps up by iteration. It keeps the iterations that all ranks timed, or if one rank's file
// ends too soon for that to be enough, those that most did.
func match(recordings []*recording) []round {
	byIteration := map[int64]round{}
	for i, rec := range recordings {
		for k := range rec.steps {
			s := &rec.steps[k]
			if byIteration[s.Iteration] == nil {
				byIteration[s.Iteration] = make(round, len(recordings))
			}
			byIteration[s.Iteration][i] = s
		}
	}
	iterations := slices.Sorted(maps.Keys(byIteration))
	if warm := slices.IndexFunc(iterations, func(i int64) bool { return i > warmUp }); warm > 0 {
		iterations = iterations[warm:]
	}
	all := measureAll(iterations, func(i int64) round { return byIteration[i] })
	if len(all) == 0 {
		return nil
	}
	counts := slices.Sorted(slices.Values(measureAll(all, round.ranks)))
	needed := counts[max(0, len(counts)-profile.MinSteps)]
	return slices.DeleteFunc(all, func(r round) bool { return r.ranks() < needed })
}

func (j *Job) breakDown() {
	unhidden := measureAll(j.rounds, round.unhidden)
	for i, rec := range j.recordings {
		var between, accumulate, forward, backward, waiting []time.Duration
		for k, r := range j.rounds {
			s := r[i]
			if s == nil {
				continue
			}
			passes := sum(measureAll(s.Accumulated, s.Own))
			between = append(between, s.Own(profile.Span{From: s.Start, To: s.Forward})-passes)
			accumulate = append(accumulate, passes)
			forward = append(forward, s.Own(profile.Span{From: s.Forward, To: s.Backward}))
			backward = append(backward, s.Own(profile.Span{From: s.Backward, To: s.Computed}))
			waiting = append(waiting, s.Exposed()-unhidden[k])
		}
		if len(forward) == 0 {
			j.Missing = append(j.Missing, rec.Rank)
			continue
		}
		j.Ranks = append(j.Ranks, Rank{
			Rank: rec.Rank, Host: rec.Host, Between: profile.Median(between), Accumulate: profile.Median(accumulate),
			Forward: profile.Median(forward), Backward: profile.Median(backward),
			Unhidden: j.Unhidden, Waiting: profile.Median(waiting),
		})
	}
	slices.Sort(j.Missing)
}

func (j *Job) findStragglers() {
	var steps [][]profile.Lag
	timesLate := map[int]int{}
	for _, r := range j.rounds {
		work := make([]time.Duration, len(r))
		for i, s := range r {
			if s != nil {
				work[i] = s.Work()
			}
		}
		if late, ok := profile.Late(work); ok {
			for i := range late {
				late[i].Rank = j.recordings[late[i].Rank].Rank
				timesLate[late[i].Rank]++
			}
			steps = append(steps, late)
		}
	}
	j.Stragglers = profile.Stragglers(steps)
	for i := range j.Ranks {
		r := &j.Ranks[i]
		r.Late = ratio(timesLate[r.Rank], len(steps))
		r.Straggler = slices.ContainsFunc(j.Stragglers, func(lag profile.Lag) bool { return lag.Rank == r.Rank })
	}
}

// sumUpBuckets describes the buckets as they were at the end of the run.
func (j *Job) sumUpBuckets() {
	layout := j.rounds[j.Steps-1].last().Buckets
	rounds := slices.DeleteFunc(slices.Clone(j.rounds), func(r round) bool {
		return !slices.EqualFunc(r.last().Buckets, layout, func(a, b profile.Bucket) bool { return slices.Equal(a.Params, b.Params) })
	})
	lasts := measureAll(rounds, round.last)
	for i, b := range layout {
		j.Buckets = append(j.Buckets, Bucket{
			Params:   measureAll(b.Params, j.param),
			Bytes:    b.Bytes,
			Sent:     median(lasts, func(s *profile.Step) int64 { return s.Buckets[i].Sent }),
			Full:     median(lasts, func(s *profile.Step) float64 { return ratio(s.Buckets[i].Launch-s.Backward, s.Computed-s.Backward) }),
			Wait:     median(lasts, func(s *profile.Step) time.Duration { return s.Buckets[i].Start - s.Buckets[i].Launch }),
			Transfer: median(rounds, func(r round) time.Duration { return r.transfer(i) }),
		})
	}
}

// Accumulates reports whether any rank makes passes without communication.
func (j *Job) Accumulates() bool {
	return slices.ContainsFunc(j.Ranks, func(r Rank) bool { return r.Accumulate > 0 })
}

// partial reports whether most of the steps lack a rank.
func (j *Job) partial() bool { return median(j.rounds, round.ranks) < j.Size }

func (j *Job) param(i int) profile.Param { return j.Params[i] }

type number interface {
	~int | ~int64 | ~float64
}

func sum[T number](values []T) (total T) {
	for _, v := range values {
		total += v
	}
	return total
}

// ratio returns part/whole, kept between 0 and 1.
func ratio[T number](part, whole T) float64 {
	if whole <= 0 {
		return 0
	}
	return min(1, max(0, float64(part)/float64(whole)))
}
