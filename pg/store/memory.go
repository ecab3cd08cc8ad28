package store

import (
	"context"
	"sync"
)

// Memory is a store for ranks that share a process. Make one with [NewMemory].
type Memory struct {
	local
	mu     sync.Mutex
	table  *table // nil once closed
	wakers map[string]*waker
}

// A waker is shared by the calls that wait for one key, so that a change disturbs nobody else.
type waker struct {
	changed chan struct{}
	waiting int
}

// NewMemory returns an empty store.
func NewMemory() *Memory {
	m := &Memory{table: newTable(), wakers: map[string]*waker{}}
	m.medium = m
	return m
}

// Close implements [Store]. It discards the content.
func (m *Memory) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.table = nil
	for key := range m.wakers {
		m.wake(key)
	}
	return nil
}

func (m *Memory) transact(ctx context.Context, f func(*table) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.table == nil {
		return ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err := f(m.table)
	for _, c := range m.table.changes {
		m.wake(c.key)
	}
	m.table.changes = nil
	return err
}

func (m *Memory) wake(key string) {
	if w := m.wakers[key]; w != nil {
		close(w.changed)
		delete(m.wakers, key)
	}
}

func (m *Memory) await(ctx context.Context, try func(*table) (string, bool)) error {
	for {
		var (
			key string
			w   *waker
		)
		err := m.transact(ctx, func(t *table) error {
			var blocked bool
			if key, blocked = try(t); blocked {
				w = m.watch(key)
			}
			return nil
		})
		if w == nil {
			return err
		}
		select {
		case <-w.changed:
		case <-ctx.Done():
			m.unwatch(key, w)
			return ctx.Err()
		}
	}
}

// watch needs the lock held.
func (m *Memory) watch(key string) *waker {
	w := m.wakers[key]
	if w == nil {
		w = &waker{changed: make(chan struct{})}
		m.wakers[key] = w
	}
	w.waiting++
	return w
}

func (m *Memory) unwatch(key string, w *waker) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w.waiting--; w.waiting == 0 && m.wakers[key] == w {
		delete(m.wakers, key)
	}
}
