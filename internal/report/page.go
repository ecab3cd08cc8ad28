package report

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"time"

	"github.com/lockstep-go/lockstep/internal/profile"
	"github.com/lockstep-go/lockstep/internal/ranks"
	"github.com/lockstep-go/lockstep/internal/words"
)

//go:embed page.html
var page string

const (
	// A bar narrower than this percentage of its chart has no room for a label.
	labelWidth = 7
	// The chart of the run has at most this many columns.
	mostColumns = 200
	// With more ranks than this the rows get thinner.
	roomyRanks = 6
)

// WriteHTML writes one page, which needs no other file and runs no script.
func (r *Report) WriteHTML(w io.Writer) error {
	t, err := template.New("page").Funcs(template.FuncMap{
		"duration": words.Duration, "bytes": words.Bytes, "rate": words.Rate, "percent": words.Percent, "count": words.Count,
		"describe": describe, "ranks": ranks.Name, "share": (*Job).share, "timeline": timeline, "breakdown": breakdown,
		"run": run, "dense": func(j *Job) bool { return len(j.Ranks) > roomyRanks },
	}).Parse(page)
	if err != nil {
		return err
	}
	return t.Execute(w, r)
}

// A bar is a box in a chart. Its measures are percentages.
type bar struct {
	Class, Label, Tip string
	Left, Width       float64
}

type row struct {
	Rank             int
	Host             string
	Straggler        bool
	Compute, Buckets []bar
}

type chart struct {
	Iteration int64
	Rows      []row
	Ticks     []bar
}

func percentage[T number](part, whole T) float64 { return math.Round(1e5*ratio(part, whole)) / 1e3 }

// typical returns the round of median length.
func (j *Job) typical() round {
	sorted := slices.SortedStableFunc(slices.Values(j.rounds), func(a, b round) int { return cmp.Compare(a.length(), b.length()) })
	return sorted[len(sorted)/2]
}

// timeline draws a typical step. The ranks leave their last collective together, so lining up the ends
// of their steps needs no common clock.
func timeline(j *Job) chart {
	r := j.typical()
	length := slices.Max(each(r, func(s *profile.Step) time.Duration { return s.End - s.Start }))
	c := chart{Iteration: r.last().Iteration, Ticks: ticks(length)}
	for i, s := range r {
		if s == nil {
			continue
		}
		rec := j.recordings[i]
		place := func(class, name string, from, to time.Duration) bar {
			b := bar{Class: class, Tip: name + ": " + words.Duration(to-from), Left: percentage(length-s.End+from, length), Width: percentage(to-from, length)}
			if b.Width >= labelWidth {
				b.Label = name
			}
			return b
		}
		line := row{Rank: rec.Rank, Host: rec.Host, Straggler: slices.Contains(j.StragglerRanks(), rec.Rank)}
		line.Compute = []bar{
			place("between", "between steps", s.Start, s.Forward),
			place("forward", "forward", s.Forward, s.Backward),
			place("backward", "backward", s.Backward, s.Computed),
			place("idle", "idle", s.Computed, s.End),
		}
		for _, pass := range s.Accumulated {
			line.Compute = append(line.Compute, place("accumulate", "accumulate", pass.From, pass.To))
		}
		for _, wait := range s.Blocked {
			line.Compute = append(line.Compute, place("idle", "idle", wait.From, wait.To))
		}
		for k, b := range s.Buckets {
			moving := b.Finish - r.transfer(k)
			if moving > b.Start {
				line.Buckets = append(line.Buckets, place("waiting", "waiting", b.Start, moving))
			}
			line.Buckets = append(line.Buckets, place("comm", fmt.Sprint("bucket ", k), moving, b.Finish))
		}
		c.Rows = append(c.Rows, line)
	}
	return c
}

// transfer returns the shortest time that any rank spent in a bucket's hook: the rest of the others' is waiting.
func (r round) transfer(bucket int) time.Duration {
	return slices.Min(each(r, func(s *profile.Step) time.Duration {
		if bucket >= len(s.Buckets) {
			return math.MaxInt64
		}
		return s.Buckets[bucket].Finish - s.Buckets[bucket].Start
	}))
}

// ticks marks an axis at round numbers.
func ticks(length time.Duration) (marks []bar) {
	const most = 8
	step := time.Duration(1)
	for i := 0; length/step >= most; i++ {
		if i%3 == 1 { // 1, 2, 5, 10, 20
			step = step / 2 * 5
		} else {
			step *= 2
		}
	}
	for i := range length/step + 1 {
		marks = append(marks, bar{Label: words.Duration(i * step), Left: percentage(i*step, length)})
	}
	return marks
}

// breakdown stacks the parts of a rank's step, on the scale of the longest stack.
func breakdown(j *Job, r Rank) (bars []bar) {
	total := func(r Rank) time.Duration { return r.Between + r.Compute() + r.Unhidden + r.Waiting }
	longest := slices.Max(measureAll(j.Ranks, total))
	var at time.Duration
	add := func(class string, d time.Duration) {
		bars = append(bars, bar{Class: class, Tip: class + ": " + words.Duration(d), Left: percentage(at, longest), Width: percentage(d, longest)})
		at += d
	}
	add("between", r.Between)
	add("accumulate", r.Accumulate)
	add("forward", r.Forward)
	add("backward", r.Backward)
	add("waiting", r.Waiting)
	add("comm", r.Unhidden)
	return bars
}

type column struct {
	Tip    string
	Height float64
}

type history struct {
	First, Last int64
	Top         time.Duration
	Columns     []column
}

// run draws the length of the steps from first to last. Rare pauses are cut off at the top.
func run(j *Job) history {
	h := history{First: j.rounds[0].last().Iteration, Last: j.rounds[j.Steps-1].last().Iteration, Top: max(j.P90*3/2, j.Step*2)}
	for rounds := range slices.Chunk(j.rounds, (j.Steps+mostColumns-1)/mostColumns) {
		length := median(rounds, round.length)
		tip := fmt.Sprintf("step %d: %s", rounds[0].last().Iteration, words.Duration(length))
		h.Columns = append(h.Columns, column{tip, percentage(length, h.Top)})
	}
	return h
}
