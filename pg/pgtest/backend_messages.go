package pgtest

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/pg"
)

// letter is one message around the ring: what this rank sends on, and where it receives the one from behind.
type letter struct {
	trial
	out, in placed
}

func (c checker) next() int     { return (c.Rank() + 1) % c.Size() }
func (c checker) previous() int { return (c.Rank() + c.Size() - 1) % c.Size() }

func (c checker) write(ctx context.Context, seed uint64, count int) (l letter, err error) {
	l.trial = trial{seed: seed, kind: pg.KindSend, dtype: pg.Float32, count: count}
	if l.out, err = c.place(ctx, l.trial, l.input(c.Rank(), c.Size())); err == nil {
		l.in, err = c.place(ctx, l.trial, make([]byte, 4*count))
	}
	return l, err
}

func (c checker) read(l letter, from int) error {
	return errors.Join(c.expect(l.out, l.input(c.Rank(), c.Size()), 0), c.expect(l.in, l.input(from, c.Size()), 0))
}

func (c checker) ring(ctx context.Context) error {
	for _, count := range []int{0, 1, 1000, c.share(300_001)} {
		l, err := c.write(ctx, 7, count)
		if err != nil {
			return err
		}
		source, err := c.SendRecv(ctx, l.out.Buffer, c.next(), l.in.Buffer, c.previous(), 0)
		if ran, err := c.excuse(err, pg.SendOp(l.out.Buffer, c.next(), 0)); !ran {
			return errors.Join(err, l.out.whole.Free(), l.in.whole.Free())
		}
		if source != c.previous() {
			return fmt.Errorf("the source is rank %d, want %d", source, c.previous())
		}
		if err := c.read(l, c.previous()); err != nil {
			return fmt.Errorf("%d elements: %w", count, err)
		}
	}
	return nil
}

// tags sends large and small messages under two tags, and receives those with the later tag first.
func (c checker) tags(ctx context.Context) error {
	tags := []int{5, 5, 9, 9}
	letters := make([]letter, len(tags))
	var sends []*pg.Work
	for i, tag := range tags {
		var err error
		if letters[i], err = c.write(ctx, uint64(8+i), []int{c.share(100_000), 3}[i%2]); err != nil {
			return err
		}
		send := pg.SendOp(letters[i].out.Buffer, c.next(), tag)
		if c.refuses(send) {
			return errors.Join(letters[i].out.whole.Free(), letters[i].in.whole.Free())
		}
		sends = append(sends, c.Start(ctx, send))
	}
	for _, i := range []int{2, 3, 0, 1} {
		if _, err := c.Recv(ctx, letters[i].in.Buffer, c.previous(), tags[i]); err != nil {
			return err
		}
	}
	for i, send := range sends {
		if err := send.Wait(); err != nil {
			return err
		}
		if err := c.read(letters[i], c.previous()); err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
	}
	return nil
}

// refuses reports whether the backend may refuse a message and does.
func (c checker) refuses(op pg.Op) bool {
	backend := c.Backends()[0]
	if op.In.OnDevice() {
		backend = c.Backends()[len(c.Backends())-1]
	}
	_, messenger := backend.(pg.Messenger)
	return c.MayRefuse != nil && c.MayRefuse(op) && (!messenger || backend.Supports(op) != nil)
}

// anySource has every other rank write to rank 0, whose first receive stays open across a collective.
func (c checker) anySource(ctx context.Context) error {
	got := []int64{0}
	receive := pg.RecvOp(pg.Of(got), pg.AnySource, 11)
	if c.refuses(receive) || c.Size() == 1 {
		return nil
	}
	if c.Rank() != 0 {
		if err := c.Barrier(ctx); err != nil {
			return err
		}
		return c.Send(ctx, pg.Of([]int64{int64(c.Rank())}), 0, 11)
	}
	heard := map[int]bool{}
	for len(heard) < c.Size()-1 {
		work := c.Start(ctx, receive)
		if len(heard) == 0 {
			if err := c.Barrier(ctx); err != nil {
				return err
			}
		}
		if err := work.Wait(); err != nil {
			return err
		}
		if heard[work.Source()] || got[0] != int64(work.Source()) {
			return fmt.Errorf("rank %d's message came from rank %d, after those of %v", got[0], work.Source(), heard)
		}
		heard[work.Source()] = true
	}
	return nil
}
