// Package pgtest runs ranks as goroutines of a test, and holds the conformance suites for backends and stores.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"testing"
	"time"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/auto"
	"github.com/lockstep-go/lockstep/pg/store"
)

// defaultTimeout ends a stuck test with the missing rank's name long before go test would end it without.
const defaultTimeout = time.Minute

// Run runs rank on size goroutines that form a group, waits for them, and fails the test if any returns an error.
// Building gorgonia graphs is not safe for concurrent use: build each rank's before Run, or under a mutex.
func Run(t testing.TB, size int, rank func(context.Context, *pg.Group) error) {
	t.Helper()
	mustPass(t, Errors(t.Context(), pg.Config{Size: size}, rank))
}

func mustPass(t testing.TB, errs []error) {
	t.Helper()
	for rank, err := range errs {
		if err != nil {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
	if errors.Join(errs...) != nil {
		t.FailNow()
	}
}

// Errors runs rank on c.Size goroutines that form a group, and returns each one's error. It fills in c.Rank and
// c.LocalRank and, where c has none, a store in memory, the default backend and a timeout of one minute.
// A rank that fails, panics or exits its goroutine aborts the group, and every group is closed.
func Errors(ctx context.Context, c pg.Config, rank func(context.Context, *pg.Group) error) []error {
	if c.Store == nil {
		c.Store = store.NewMemory()
		defer c.Store.Close()
	}
	if c.Backend == nil {
		c.Backend = auto.Connector{}
	}
	if c.Timeout == 0 {
		c.Timeout = defaultTimeout
	}
	errs := make([]error, max(c.Size, 1)) // pg.New explains a bad size
	var ranks sync.WaitGroup
	for r := range errs {
		own := c
		own.Rank, own.LocalRank = r, r
		ranks.Go(func() { runRank(ctx, own, rank, &errs[r]) })
	}
	ranks.Wait()
	return errs
}

func runRank(ctx context.Context, c pg.Config, rank func(context.Context, *pg.Group) error, result *error) {
	g, err := pg.New(ctx, c)
	if err != nil {
		*result = err
		return
	}
	defer func() {
		if value := recover(); value != nil {
			*result = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
		if *result != nil {
			g.Abort(*result)
		}
		if err := g.Close(); err != nil {
			*result = errors.Join(*result, err)
		}
	}()
	*result = errors.New("the rank's goroutine exited, as a failed require makes it do")
	*result = rank(ctx, g)
}
