package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/lockstep-go/lockstep/internal/ranks"
)

// Control runs small collectives over a store, for ranks that have no group yet or no longer have one.
//
// All ranks must make each call, with the same name and root. A name serves once in a store, where its keys stay.
// Calls with different names may run concurrently. When a call's context ends, its error is a [*MissingError] if the
// store can still say who had not arrived.
type Control struct {
	store      Store
	rank, size int

	mu   sync.Mutex
	used map[string]bool
}

// A MissingError names the ranks that a control collective waited for in vain.
type MissingError struct {
	Name  string // of the call
	Ranks []int
	Err   error // the context's
}

func (e *MissingError) Error() string {
	return fmt.Sprintf("store: %q is still missing %s: %v", e.Name, ranks.Name(e.Ranks), e.Err)
}

func (e *MissingError) Unwrap() error { return e.Err }

// NewControl returns the handle of one rank out of size. It does not use the store yet, and never closes it.
func NewControl(s Store, rank, size int) (*Control, error) {
	if s == nil {
		return nil, errors.New("store: control collectives need a store")
	}
	if size > MaxKeysPerCall {
		return nil, fmt.Errorf("store: %w", tooLarge("ranks", size, MaxKeysPerCall))
	}
	if rank < 0 || rank >= size {
		return nil, fmt.Errorf("store: there is no rank %d among %d", rank, size)
	}
	return &Control{store: s, rank: rank, size: size, used: map[string]bool{}}, nil
}

// Barrier returns once all ranks have called it.
func (c *Control) Barrier(ctx context.Context, name string) error {
	if err := c.begin(name, 0); err != nil {
		return err
	}
	return c.meet(ctx, name)
}

// Sum returns the sum of all ranks' values.
func (c *Control) Sum(ctx context.Context, name string, value int64) (int64, error) {
	if err := c.begin(name, 0); err != nil {
		return 0, err
	}
	if _, err := c.store.Add(ctx, name+"/sum", value); err != nil {
		return 0, err
	}
	if err := c.meet(ctx, name); err != nil {
		return 0, err
	}
	return c.store.Add(ctx, name+"/sum", 0)
}

// Broadcast returns root's value on every rank. Root does not wait for the others.
func (c *Control) Broadcast(ctx context.Context, name string, value []byte, root int) ([]byte, error) {
	if err := c.begin(name, root); err != nil {
		return nil, err
	}
	if c.rank == root {
		return slices.Clone(value), c.store.Set(ctx, rankKey(name, root), value)
	}
	return c.receive(ctx, name, rankKey(name, root), root)
}

// Scatter returns root's values[r] on each rank r. Root does not wait for the others, whose values are ignored.
func (c *Control) Scatter(ctx context.Context, name string, values [][]byte, root int) ([]byte, error) {
	if c.rank == root && len(values) != c.size {
		return nil, fmt.Errorf("store: %q scatters %d values to %d ranks", name, len(values), c.size)
	}
	if err := c.begin(name, root); err != nil {
		return nil, err
	}
	if c.rank != root {
		return c.receive(ctx, name, rankKey(name, c.rank), root)
	}
	parts := make(map[string][]byte, c.size)
	for rank, value := range values {
		parts[rankKey(name, rank)] = value
	}
	return slices.Clone(values[root]), c.store.MultiSet(ctx, parts)
}

// Gather returns all ranks' values, in rank order, on root. The others get nil and do not wait.
func (c *Control) Gather(ctx context.Context, name string, value []byte, root int) ([][]byte, error) {
	if err := c.begin(name, root); err != nil {
		return nil, err
	}
	if err := c.store.Set(ctx, rankKey(name, c.rank), value); err != nil || c.rank != root {
		return nil, err
	}
	keys := make([]string, c.size)
	for rank := range keys {
		keys[rank] = rankKey(name, rank)
	}
	values, err := c.store.MultiGet(ctx, keys...)
	return values, c.blame(ctx, name, err)
}

// AllGather returns all ranks' values, in rank order, on every rank.
func (c *Control) AllGather(ctx context.Context, name string, value []byte) ([][]byte, error) {
	return c.Gather(ctx, name, value, c.rank)
}

func rankKey(name string, rank int) string { return name + "/" + strconv.Itoa(rank) }

func (c *Control) begin(name string, root int) error {
	if root < 0 || root >= c.size {
		return fmt.Errorf("store: %q has root %d, but there are %d ranks", name, root, c.size)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.used[name] {
		return fmt.Errorf("store: the name %q was used before: each control collective needs its own", name)
	}
	c.used[name] = true
	return nil
}

// meet costs each rank a few requests whatever the size. The ranks' own keys are there only to tell who is missing.
func (c *Control) meet(ctx context.Context, name string) error {
	if err := c.store.Set(ctx, rankKey(name, c.rank), nil); err != nil {
		return err
	}
	arrived, err := c.store.Add(ctx, name+"/arrived", 1)
	switch {
	case err != nil:
		return err
	case arrived > int64(c.size):
		return fmt.Errorf("store: %d ranks out of %d came to %q: the name was used before in this store", arrived, c.size, name)
	case arrived == int64(c.size):
		return c.store.Set(ctx, name+"/done", nil)
	}
	return c.blame(ctx, name, c.store.Wait(ctx, name+"/done"))
}

func (c *Control) receive(ctx context.Context, name, key string, root int) ([]byte, error) {
	value, err := c.store.Get(ctx, key)
	if err != nil && ctx.Err() != nil {
		return nil, &MissingError{name, []int{root}, ctx.Err()}
	}
	return value, err
}

// blameTimeout is the time allowed, after a call's context has ended, for asking the store who is missing.
const blameTimeout = 2 * time.Second

func (c *Control) blame(ctx context.Context, name string, err error) error {
	if err == nil || ctx.Err() == nil {
		return err
	}
	inquiry, cancel := context.WithTimeout(context.WithoutCancel(ctx), blameTimeout)
	defer cancel()
	missing, inquiryErr := c.missing(inquiry, name, 0, c.size)
	if inquiryErr != nil || len(missing) == 0 {
		return err
	}
	return &MissingError{name, missing, ctx.Err()}
}

// missing bisects the ranks from first up to end, so that a few absentees in a large job take few requests.
func (c *Control) missing(ctx context.Context, name string, first, end int) ([]int, error) {
	var keys []string
	for rank := first; rank < end; rank++ {
		keys = append(keys, rankKey(name, rank))
	}
	if all, err := c.store.Check(ctx, keys...); all || err != nil {
		return nil, err
	}
	if len(keys) == 1 {
		return []int{first}, nil
	}
	low, err := c.missing(ctx, name, first, (first+end)/2)
	if err != nil {
		return nil, err
	}
	high, err := c.missing(ctx, name, (first+end)/2, end)
	return append(low, high...), err
}
