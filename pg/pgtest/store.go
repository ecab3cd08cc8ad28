package pgtest

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/pg/store"
)

// TestStore checks that an implementation keeps the promises of [store.Store]. Each subtest calls open for two
// handles on one new, empty store, and closes them when it ends. They may be the same handle.
func TestStore(t *testing.T, open func(t *testing.T) (first, second store.Store)) {
	for _, test := range []struct {
		name string
		run  func(storeCase)
	}{
		{"MatchesSerialModel", storeCase.matchesSerialModel},
		{"KeepsNoSlice", storeCase.keepsNoSlice},
		{"WaitersWake", storeCase.waitersWake},
		{"WaitersGiveUp", storeCase.waitersGiveUp},
		{"UpdatesAreAtomic", storeCase.updatesAreAtomic},
		{"EachValueIsPoppedOnce", storeCase.eachValueIsPoppedOnce},
		{"Limits", storeCase.limits},
		{"Close", storeCase.closing},
	} {
		t.Run(test.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			first, second := open(t)
			defer first.Close()
			defer second.Close()
			test.run(storeCase{require.New(t), ctx, [2]store.Store{first, second}})
		})
	}
}

type storeCase struct {
	*require.Assertions
	ctx     context.Context
	handles [2]store.Store
}

func (c storeCase) handle(i int) store.Store { return c.handles[i%2] }

func (c storeCase) holds(key, want string) {
	got, err := c.handle(1).Get(c.ctx, key)
	c.NoError(err)
	c.Equal(want, string(got))
}

// blockingCalls are the calls that wait, for the keys "a" and "b" or for the queue "q".
func blockingCalls(s store.Store) []func(context.Context) (string, error) {
	return []func(context.Context) (string, error){
		func(ctx context.Context) (string, error) {
			value, err := s.Get(ctx, "b")
			return string(value), err
		},
		func(ctx context.Context) (string, error) {
			values, err := s.MultiGet(ctx, "b", "a")
			return string(bytes.Join(values, nil)), err
		},
		func(ctx context.Context) (string, error) { return "", s.Wait(ctx, "a", "b") },
		func(ctx context.Context) (string, error) {
			value, err := s.Pop(ctx, "q")
			return string(value), err
		},
	}
}

// startBlocking starts the blocking calls, uses the same handle while they wait, and returns how to collect them.
func (c storeCase) startBlocking(ctx context.Context) func() ([]string, []error) {
	calls := blockingCalls(c.handle(0))
	results, errs := make([]string, len(calls)), make([]error, len(calls))
	var group errgroup.Group
	for i, call := range calls {
		group.Go(func() error {
			results[i], errs[i] = call(ctx)
			return nil
		})
	}
	for range 20 {
		c.NoError(c.handle(0).Set(c.ctx, "a", []byte("A")))
	}
	return func() ([]string, []error) {
		c.NoError(group.Wait())
		return results, errs
	}
}

func (c storeCase) waitersWake() {
	collect := c.startBlocking(c.ctx)
	_, err := c.handle(1).CompareAndSet(c.ctx, "b", []byte("other"), []byte("wrong"))
	c.NoError(err)
	_, err = c.handle(1).CompareAndSet(c.ctx, "b", nil, []byte("B"))
	c.NoError(err)
	c.NoError(c.handle(1).Push(c.ctx, "q", []byte("Q")))
	results, errs := collect()
	c.Equal(make([]error, len(errs)), errs)
	c.Equal([]string{"B", "BA", "", "Q"}, results)
}

func (c storeCase) waitersGiveUp() {
	ctx, cancel := context.WithCancel(c.ctx)
	collect := c.startBlocking(ctx)
	_, err := c.handle(1).CompareAndSet(c.ctx, "b", []byte("other"), []byte("wrong"))
	c.NoError(err)
	c.NoError(c.handle(1).Set(c.ctx, "q", []byte("a value, which is no queue")))
	cancel()
	_, errs := collect()
	for _, err := range errs {
		c.ErrorIs(err, context.Canceled)
	}
	for _, call := range blockingCalls(c.handle(0)) {
		brief, cancel := context.WithTimeout(c.ctx, 20*time.Millisecond)
		_, err := call(brief)
		cancel()
		c.ErrorIs(err, context.DeadlineExceeded)
	}
	c.ErrorIs(c.handle(0).Set(ctx, "a", []byte("late")), context.Canceled)
	c.holds("a", "A")

	c.NoError(c.handle(0).Push(c.ctx, "q", []byte("Q")))
	value, err := c.handle(0).Pop(c.ctx, "q")
	c.NoError(err, "an abandoned Pop must take nothing")
	c.Equal("Q", string(value))
}

func (c storeCase) closing() {
	collect := c.startBlocking(c.ctx)
	c.NoError(c.handle(0).Close())
	_, errs := collect()
	for _, err := range errs {
		c.ErrorIs(err, store.ErrClosed)
	}
	c.ErrorIs(c.handle(0).Set(c.ctx, "a", nil), store.ErrClosed)
	c.NoError(c.handle(0).Close())
}

func (c storeCase) keepsNoSlice() {
	s, value := c.handle(0), []byte("kept")
	c.NoError(s.Set(c.ctx, "set", value))
	c.NoError(s.MultiSet(c.ctx, map[string][]byte{"multi": value}))
	c.NoError(s.Append(c.ctx, "append", value))
	c.NoError(s.Push(c.ctx, "q", value))
	held, err := s.CompareAndSet(c.ctx, "swap", nil, value)
	c.NoError(err)
	got, err := s.Get(c.ctx, "set")
	c.NoError(err)
	tried, _, err := s.TryGet(c.ctx, "multi")
	c.NoError(err)
	for _, b := range [][]byte{value, held, got, tried} {
		clear(b)
	}
	for _, key := range []string{"set", "multi", "append", "swap"} {
		c.holds(key, "kept")
	}
	popped, err := s.Pop(c.ctx, "q")
	c.NoError(err)
	c.Equal("kept", string(popped))
}

func (c storeCase) updatesAreAtomic() {
	const workers, rounds = 4, 15
	var group errgroup.Group
	for worker := range workers {
		s := c.handle(worker)
		group.Go(func() error {
			for round := range rounds {
				if _, err := s.Add(c.ctx, "sum", 1); err != nil {
					return err
				}
				elected, err := s.CompareAndSet(c.ctx, "round"+strconv.Itoa(round), nil, []byte{byte(worker)})
				if err == nil && bytes.Equal(elected, []byte{byte(worker)}) {
					err = s.Append(c.ctx, "winners", []byte("w"))
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	c.NoError(group.Wait())
	c.holds("sum", strconv.Itoa(workers*rounds))
	c.holds("winners", strings.Repeat("w", rounds))
}

func (c storeCase) eachValueIsPoppedOnce() {
	const workers, each = 4, 10
	want, got := make([]string, workers*each), make([]string, workers*each)
	var group errgroup.Group
	for worker := range workers {
		group.Go(func() error {
			for i := range each {
				value, err := c.handle(worker).Pop(c.ctx, "q")
				if err != nil {
					return err
				}
				got[worker*each+i] = string(value)
			}
			return nil
		})
	}
	for i := range want {
		want[i] = fmt.Sprint("job", i)
		c.NoError(c.handle(i).Push(c.ctx, "q", []byte(want[i])))
	}
	c.NoError(group.Wait())
	c.ElementsMatch(want, got)
}

func (c storeCase) limits() {
	s := c.handle(0)
	largest := bytes.Repeat([]byte("01234567"), store.MaxValueBytes/8)
	c.NoError(s.Set(c.ctx, "k", largest))
	c.ErrorIs(s.Set(c.ctx, "k", make([]byte, store.MaxValueBytes+1)), store.ErrTooLarge)
	c.ErrorIs(s.Set(c.ctx, strings.Repeat("k", store.MaxKeyBytes+1), nil), store.ErrTooLarge)
	c.ErrorIs(s.Wait(c.ctx, make([]string, store.MaxKeysPerCall+1)...), store.ErrTooLarge)
	many := map[string][]byte{}
	for i := range store.MaxCallBytes / store.MaxValueBytes {
		many[strconv.Itoa(i)] = largest
	}
	c.ErrorIs(s.MultiSet(c.ctx, many), store.ErrTooLarge)

	got, err := c.handle(1).Get(c.ctx, "k")
	c.NoError(err)
	c.True(bytes.Equal(largest, got), "the largest value came back changed")
	keys, err := s.List(c.ctx)
	c.NoError(err)
	c.Equal([]string{"k"}, keys)
}
