package pgtest

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep-go/lockstep/pg"
)

// Options fits the conformance suite to a backend.
type Options struct {
	// Sizes lists the group sizes that TestBackend tries. Nil means 1 to 9.
	Sizes []int
	// MayRefuse reports whether the backend is allowed to refuse op as unsupported. Nil allows no refusal.
	MayRefuse func(op pg.Op) bool
	// NoRankOrder says that the backend refuses pg.Config.RankOrder, which is otherwise required of a pg.Monitor.
	NoRankOrder bool
	// Upload, unless nil, puts the suite's data in device memory: it returns a device copy of a host buffer,
	// which the suite frees. Download then returns a host copy of a device buffer.
	Upload, Download func(g *pg.Group, b pg.Buffer) (pg.Buffer, error)
}

// TestBackend is the conformance suite for c.Backend, on goroutine ranks: CheckGroup at each size, rank order unless
// the backend refuses it, ranks that disagree, stay away, abort or leave, and no goroutine left behind.
// A pg.Monitor is held to the promises of the Go backends: it names the rank at fault, sums half types in float32
// and passes on every NaN.
//
// c is completed as in Errors, and the suite sets its Size. The test must not run in parallel with others.
func TestBackend(t *testing.T, c pg.Config, o Options) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	if c.Store != nil {
		t.Fatal("the suite forms many groups, each with a store of its own: leave Store nil")
	}
	if o.Sizes == nil {
		o.Sizes = []int{1, 2, 3, 4, 5, 6, 7, 8, 9}
	}
	isGo := false
	for _, size := range o.Sizes {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			c := c
			c.Size = size
			mustPass(t, Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
				if g.Rank() == 0 {
					isGo = checker{Group: g}.isGo()
				}
				return CheckGroup(ctx, g, o)
			}))
		})
	}
	t.Run("rank order", func(t *testing.T) {
		c := c
		c.Size, c.RankOrder = 5, true
		errs := Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error { return checker{g, o}.rankOrder(ctx) })
		if isGo && !o.NoRankOrder || !errors.Is(errs[0], pg.ErrUnsupported) {
			mustPass(t, errs)
		}
	})
	t.Run("mismatch", func(t *testing.T) {
		c := c
		if !isGo {
			c.Debug = pg.DebugDetail
		}
		testMismatches(t, c)
	})
	t.Run("failure", func(t *testing.T) { testFailures(t, c) })
}

// CheckGroup is the part of the conformance suite that needs only a healthy group, for ranks that are processes.
// It checks every collective, type, reduction and kind of message against a serial reference, with seeded data.
// All ranks call it. After an error the ranks may be out of step, so abort the group.
func CheckGroup(ctx context.Context, g *pg.Group, o Options) error {
	c := checker{g, o}
	for _, check := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"reductions", c.everyReduction}, {"collectives", c.everyCollective}, {"several at once", c.severalAtOnce},
		{"turns", c.turns}, {"same bits", c.sameBits}, {"edges of the range", c.edgesOfRange}, {"sparse", c.sparse},
		{"refusals", c.refusals}, {"ring", c.ring}, {"tags", c.tags}, {"any source", c.anySource}, {"subgroups", c.subgroups},
	} {
		if err := check.run(ctx); err != nil {
			return fmt.Errorf("%s: %w", check.name, err)
		}
	}
	return nil
}
