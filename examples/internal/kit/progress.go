package kit

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/lockstep-go/lockstep/ddp/sampler"
	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
)

// Progress shows one epoch on rank 0: a bar while it runs, if the output is a terminal, and a line at its end.
type Progress struct {
	name    string
	group   *pg.Group
	lossSum float64
	samples int
	stepped bool
	start   time.Time
	bar     *progressbar.ProgressBar
}

// NewProgress begins an epoch, counted from 0, of so many steps.
func NewProgress(group *pg.Group, epoch, epochs, steps int) *Progress {
	p := &Progress{name: fmt.Sprintf("epoch %d/%d", epoch+1, epochs), group: group, start: time.Now()}
	p.bar = progressbar.NewOptions(steps,
		progressbar.OptionSetVisibility(group.Rank() == 0 && term.IsTerminal(int(os.Stdout.Fd()))),
		progressbar.OptionSetDescription(p.name), progressbar.OptionThrottle(50*time.Millisecond), progressbar.OptionClearOnFinish())
	return p
}

// Step counts one step, whose loss was a mean over so many of this rank's samples.
func (p *Progress) Step(loss float64, samples int) {
	p.lossSum, p.samples, p.stepped = p.lossSum+loss*float64(samples), p.samples+samples, true
	_ = p.bar.Add(1) // a bar that cannot be drawn is no reason to stop
}

// End reports the epoch's mean loss. All ranks call it.
func (p *Progress) End(ctx context.Context) error {
	if !p.stepped { // the run has resumed at a later point
		return nil
	}
	_ = p.bar.Finish()
	loss, err := sampler.Mean(ctx, p.group, p.lossSum, p.samples)
	if err == nil && p.group.Rank() == 0 {
		fmt.Printf("%s: loss %.4f, %.1f s\n", p.name, loss, time.Since(p.start).Seconds())
	}
	return err
}

// PrintStats has rank 0 say where a step's time went.
func PrintStats(group *pg.Group, s logger.Stats) {
	if group.Rank() != 0 || s.Iteration == 0 {
		return
	}
	ms := func(t logger.Timer) float64 { return t.P50.Seconds() * 1e3 }
	fmt.Printf("a step: forward %.1f ms, backward %.1f ms, waiting %.1f ms; %d buckets, %d bytes sent\n",
		ms(s.Forward), ms(s.Backward), ms(s.Exposed), s.BucketsReduced, s.BytesSent/s.Iteration)
}
