package native

import (
	"context"
	"runtime"
	"time"
)

const (
	eagerPolls   = 200
	shortestRest = 10 * time.Microsecond
	longestRest  = time.Millisecond
)

// A Pacer spaces out the polls of a library that makes progress only while it is polled. The first ones follow each
// other at once. After those it sleeps for an eighth of the time waited so far, so that a long wait costs little
// processor time and ends little late. The zero value is the start of a wait.
type Pacer struct {
	polls int
	since time.Time
}

// Rest is called after each poll that found nothing.
func (p *Pacer) Rest() {
	if p.polls++; p.polls < eagerPolls {
		return
	}
	if p.polls == eagerPolls {
		p.since = time.Now()
	}
	if rest := time.Since(p.since) / 8; rest < longestRest {
		runtime.Gosched() // the nap may hold this thread's processor
		nap(max(rest, shortestRest))
	} else {
		time.Sleep(longestRest)
	}
}

// Poll calls test until it reports that it is done or fails, or until ctx ends.
func Poll(ctx context.Context, test func() (done bool, err error)) error {
	var pacer Pacer
	for {
		if done, err := test(); done || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		pacer.Rest()
	}
}

// Detach runs a call that blocks in C and waits for it until ctx ends. Nothing can interrupt such a call, so it is
// then left behind for as long as the process lives, and the caller must not read what fn writes.
func Detach(ctx context.Context, fn func() error) error {
	result := make(chan error, 1)
	go func() { result <- fn() }()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
