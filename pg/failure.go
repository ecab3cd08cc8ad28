package pg

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/lockstep-go/lockstep/internal/ranks"
)

// closeGrace is how long Close lets calls in flight finish.
const closeGrace = 500 * time.Millisecond

// Abort fails the group on every rank, with an ErrAborted that names this rank and quotes cause.
// Subgroups fail with it. It does nothing to a group that has failed already. The group must still be closed.
func (g *Group) Abort(cause error) {
	if cause == nil {
		cause = errors.New("no cause given")
	}
	_ = g.core.fail(g.core.gaveUp(cause))
}

// Err returns the failure that this rank has met, an ErrAborted after Close, and otherwise nil.
func (g *Group) Err() error {
	if failure := g.core.failure.Load(); failure != nil {
		return failure
	}
	return nil
}

// Shutdown waits until all ranks have called it and this rank's calls have finished, then closes the group.
// The group is closed even if it returns an error.
func (g *Group) Shutdown(ctx context.Context) error {
	if err := g.barrierThen(ctx, "shutdown", nil); err != nil {
		return errors.Join(err, g.Close())
	}
	if err := g.core.close(ctx); err != nil {
		return err
	}
	if failure := g.core.failure.Load(); !errors.Is(failure, errClosed) {
		return failure.during("shutdown")
	}
	return nil
}

// Close leaves the group without waiting for the other ranks. Calls still in flight get half a second, and then
// abort the group. Memory from Alloc stays usable until it is freed. Closing again does nothing.
func (g *Group) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return g.core.close(ctx)
}

var errClosed = errors.New("the group is closed")

func closedError() *Error {
	return &Error{Class: ErrAborted, Reason: errClosed.Error(), Cause: errClosed}
}

func (k *core) close(patience context.Context) error {
	idle := k.calls.shut()
	select {
	case <-idle:
	case <-patience.Done():
		_ = k.fail(k.gaveUp(errors.New("it closed the group during a call")))
		<-idle
	}
	k.closing.Do(func() {
		var failure error
		k.failing.Lock()
		if !k.failure.CompareAndSwap(nil, closedError()) {
			failure = k.failure.Load()
		}
		k.failing.Unlock()
		k.end()
		k.watchdog.Wait()
		for _, backend := range slices.Backward(k.backends) {
			k.closeErr = errors.Join(k.closeErr, backend.Close())
		}
		if k.config.open.Add(-1) == 0 && k.config.OnClose != nil {
			k.closeErr = errors.Join(k.closeErr, k.config.OnClose(failure))
		}
		if k.config.Debug >= DebugInfo {
			k.log.Info("closed")
		}
	})
	return k.closeErr
}

// fail aborts the group unless it has failed already, and returns the first failure.
func (k *core) fail(err *Error) *Error {
	k.failing.Lock()
	defer k.failing.Unlock()
	if k.failure.CompareAndSwap(nil, err) {
		for _, backend := range k.backends {
			backend.Abort(err)
		}
		k.end()
		if k.config.Debug >= DebugInfo {
			k.log.Info("failed", zap.Error(err))
		}
	}
	return k.failure.Load()
}

// ended returns why the group takes no more calls.
func (k *core) ended() *Error {
	if failure := k.failure.Load(); failure != nil {
		return failure
	}
	return closedError()
}

func (k *core) gaveUp(cause error) *Error {
	reason := fmt.Sprintf("rank %d gave up: %v", k.config.Rank, cause)
	return &Error{Class: ErrAborted, Ranks: []int{k.config.Rank}, Reason: reason, Cause: cause}
}

// classify gives a backend's or a context's error its class. culprits is asked only after a deadline.
func (k *core) classify(ctx context.Context, err error, culprits func() []int) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		timeout := k.timedOut(culprits(), "until its deadline")
		timeout.Cause = ctx.Err()
		return timeout
	case ctx.Err() != nil:
		cancelled := k.gaveUp(context.Cause(ctx))
		cancelled.Cause = errors.Join(ctx.Err(), cancelled.Cause)
		return cancelled
	}
	return k.gaveUp(err)
}

func (k *core) timedOut(culprits []int, howLong string) *Error {
	awaited := "the other ranks"
	if len(culprits) > 0 {
		awaited = ranks.Name(culprits)
	}
	return &Error{Class: ErrTimeout, Ranks: culprits, Reason: fmt.Sprintf("rank %d waited %s for %s", k.config.Rank, howLong, awaited)}
}

// gate counts the calls in flight, and admits none once it is shut.
type gate struct {
	mu     sync.Mutex
	inside int
	idle   chan struct{} // made on shutting, closed when the last call leaves
}

func (g *gate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.idle != nil {
		return false
	}
	g.inside++
	return true
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.inside--; g.inside == 0 && g.idle != nil {
		close(g.idle)
	}
}

func (g *gate) shut() <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.idle == nil {
		g.idle = make(chan struct{})
		if g.inside == 0 {
			close(g.idle)
		}
	}
	return g.idle
}
