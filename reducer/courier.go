package reducer

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"go.uber.org/zap"

	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/pg"
)

// A courier is the goroutine that communicates for one step: the control message first, then each bucket as it is
// launched. The group runs one turn at a time in any case, and with one goroutine a hook needs no locks.
type courier struct {
	r     *Reducer
	turns chan *pg.Turn // the buckets', in index order
	done  chan struct{}

	// These may be read once done is closed.
	err    error
	agreed agreement
	unused []bool // by parameter: no rank used it
	spoilt spoilage
	silent bool // a hook sent nothing
}

func (r *Reducer) dispatch(ctx context.Context, opening func() (agreement, error)) *courier {
	c := &courier{
		r: r, turns: make(chan *pg.Turn, len(r.layout.members)), done: make(chan struct{}),
		unused: make([]bool, len(r.params)),
	}
	if r.config.SkipNonFinite {
		r.hook.Mark()
	}
	go func() {
		defer close(c.done)
		c.err = errors.New("reducer: the hook ended its goroutine") // stays only after runtime.Goexit
		defer c.giveUpRest()
		c.err = c.deliver(ctx, opening)
	}()
	return c
}

// wait is called once, after the last launch.
func (c *courier) wait() error {
	close(c.turns)
	<-c.done
	return c.err
}

func (c *courier) giveUpRest() {
	if c.err != nil {
		c.r.alert(c.err)
	}
	for turn := range c.turns {
		turn.Release()
	}
}

func (c *courier) deliver(ctx context.Context, opening func() (agreement, error)) (err error) {
	if c.agreed, err = opening(); err != nil {
		return err
	}
	b := 0
	for turn := range c.turns {
		// A turn that fails is never released, or the next call could start before the group is aborted.
		if err := c.reduce(ctx, turn, b); err != nil {
			return fmt.Errorf("reducer: bucket %d (%s): %w", b, c.r.nameParams(c.r.layout.members[b]), err)
		}
		turn.Release()
		b++
	}
	return nil
}

func (c *courier) reduce(ctx context.Context, turn *pg.Turn, b int) error {
	r, l := c.r, c.r.layout
	if err := turn.Wait(ctx); err != nil {
		return err
	}
	flat := l.storage.Buckets[b]
	r.tally.close(b, flat)
	r.tally.average(flat)
	unused, anyUsed, err := c.findUnused(ctx, turn.Group(), l.members[b])
	if err != nil || !anyUsed {
		return err
	}
	if r.config.SkipNonFinite && !c.spoilt.local.check(l, b) {
		clear(flat.Bytes()) // the step is lost, and a hook that never sees a NaN cannot keep one
	}

	before := turn.BytesSent()
	r.config.Recorder.Start(b)
	err = r.callHook(ctx, turn.Group(), &hooks.Bucket{
		Index: b, Last: b == len(l.members)-1, Step: r.hookSteps, Buffer: flat, Params: l.params[b], Grads: l.grads[b],
		Unused: unused, Scale: c.agreed.scale, State: (*hooks.State)(&r.hook),
	})
	r.config.Recorder.Finish(b, turn.BytesSent())
	if err != nil {
		return err
	}
	c.silent = c.silent || turn.BytesSent() == before && flat.Len() > 0
	if r.config.SkipNonFinite {
		c.spoilt.reduced.check(l, b)
	}
	return nil
}

func (r *Reducer) callHook(ctx context.Context, g *pg.Group, b *hooks.Bucket) (err error) {
	defer func() {
		if value := recover(); value != nil {
			r.config.Logger.Error("the hook panicked", zap.Int("rank", g.Rank()), zap.ByteString("stack", debug.Stack()))
			err = fmt.Errorf("the hook panicked: %v", value)
		}
	}()
	if err := r.config.Hook(ctx, g, b); err != nil {
		return err
	}
	return g.Err() // in case the hook dropped it
}
