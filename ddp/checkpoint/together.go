package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lockstep-go/lockstep/pg"
)

const (
	// leastPatience is how long a disk may show no progress, however short the group's timeout.
	leastPatience   = 10 * time.Minute
	maxMessageBytes = 4096
)

// classes lists what errors.Is still finds in an error that has come from another rank.
func classes() []error {
	return []error{ErrDamaged, ErrIncompatible, pg.ErrInvalid, pg.ErrUnsupported, fs.ErrNotExist, fs.ErrPermission, syscall.ENOSPC}
}

// A relayed error arose on another rank.
type relayed struct {
	message string
	class   error // may be nil
}

func (r relayed) Error() string { return r.message }
func (r relayed) Unwrap() error { return r.class }

// inTurn makes collectives under a label, so that they can never pair with another rank's unrelated call.
func inTurn(g *pg.Group, label string, call func(*pg.Group) error) error {
	turn := g.Reserve("checkpoint: " + label)
	defer turn.Release()
	return call(turn.Group())
}

// relay returns root's error on all ranks.
func relay(ctx context.Context, g *pg.Group, root int, failure error) error {
	class, length, message := []int{0}, []int{0}, make([]byte, maxMessageBytes)
	if g.Rank() == root {
		class[0] = slices.IndexFunc(classes(), func(class error) bool { return errors.Is(failure, class) })
		length[0] = copy(message, failure.Error())
	}
	err := g.Do(ctx, pg.BroadcastOp(pg.Of(class), root), pg.BroadcastOp(pg.Of(length), root), pg.BroadcastOp(pg.Of(message), root))
	if err != nil {
		return errors.Join(failure, err)
	}
	// A rank that returned at once might abort the group before a slower one has heard why.
	_ = g.Barrier(ctx)
	if g.Rank() == root {
		return failure
	}
	heard := relayed{message: string(message[:length[0]])}
	if class[0] >= 0 {
		heard.class = classes()[class[0]]
	}
	return heard
}

// agree fails on all ranks if any has failed or has another fingerprint of the subject. The group stays usable.
func agree(ctx context.Context, g *pg.Group, label, subject string, fingerprint uint32, failure error) error {
	const failed = -1
	own, all := []int64{int64(fingerprint)}, make([]int64, g.Size())
	if failure != nil {
		own[0], failure = failed, fmt.Errorf("on rank %d: %w", g.Rank(), failure)
	}
	return inTurn(g, label, func(g *pg.Group) error {
		if err := g.AllGather(ctx, pg.Of(all), pg.Of(own)); err != nil {
			return errors.Join(failure, err)
		}
		if rank := slices.Index(all, failed); rank >= 0 {
			return relay(ctx, g, rank, failure)
		}
		if rank := slices.IndexFunc(all, func(f int64) bool { return f != all[0] }); rank >= 0 {
			_ = g.Barrier(ctx) // as in relay
			return errorf(pg.ErrMismatch, "the %s of rank %d differs from that of rank 0", subject, rank)
		}
		return nil
	})
}

// onRoot runs work on one rank, and returns its error on all. The others wait in a series of short calls, so the work
// may outlast the group's timeout while the loss of a rank is still noticed.
func onRoot(ctx context.Context, g *pg.Group, root int, work func(pulse) error) error {
	return inTurn(g, "waiting for the disk", func(g *pg.Group) error {
		if g.Rank() == root {
			return lead(ctx, g, max(g.Timeout(), leastPatience), work)
		}
		for news := []int{working}; ; {
			switch err := g.Broadcast(ctx, pg.Of(news), root); {
			case err != nil || news[0] == succeeded:
				return err
			case news[0] == gaveUp:
				return relay(ctx, g, root, nil)
			}
		}
	})
}

// What the root tells the others.
const (
	working = iota
	succeeded
	gaveUp
)

// lead returns only once the work has ended, which it does not cut short for the loss of another rank: a checkpoint is
// worth most just then. If the work gives no pulse for too long, it releases the others by aborting the group.
func lead(ctx context.Context, g *pg.Group, patience time.Duration, work func(pulse) error) error {
	var (
		start     = time.Now()
		lastPulse atomic.Int64
		done      = make(chan error, 1)
	)
	go func() {
		done <- work(func() error {
			lastPulse.Store(int64(time.Since(start)))
			return context.Cause(ctx)
		})
	}()
	tell := func(news int) error { return g.Broadcast(ctx, pg.Of([]int{news}), g.Rank()) }
	for {
		select {
		case failure := <-done:
			if failure == nil {
				return tell(succeeded)
			}
			if err := tell(gaveUp); err != nil {
				return errors.Join(failure, err)
			}
			return relay(ctx, g, g.Rank(), failure)
		case <-time.After(min(g.Timeout()/8, 250*time.Millisecond)):
		}
		if time.Since(start)-time.Duration(lastPulse.Load()) > patience {
			g.Abort(fmt.Errorf("its disk has made no progress for %v", patience))
		}
		if err := tell(working); err != nil {
			return errors.Join(err, <-done)
		}
	}
}
