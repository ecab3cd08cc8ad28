package store

import (
	"bytes"
	"context"
)

// A medium gives exclusive access to a table.
type medium interface {
	// transact runs f once. If f fails it has changed nothing.
	transact(ctx context.Context, f func(*table) error) error
	// await runs try until it no longer names a key that it lacks.
	await(ctx context.Context, try func(*table) (lacking string, blocked bool)) error
}

// local implements Store, except for Close, for the stores that hold their table in this process.
type local struct{ medium medium }

func (l local) do(ctx context.Context, call string, keys []string, values [][]byte, f func(*table) error) error {
	err := checkLimits(keys, values...)
	if err == nil {
		err = l.medium.transact(ctx, f)
	}
	return failure(call, keys, err)
}

// look is do for a call that takes no value and cannot fail.
func (l local) look(ctx context.Context, call string, keys []string, f func(*table)) error {
	return l.do(ctx, call, keys, nil, func(t *table) error { f(t); return nil })
}

func (l local) block(ctx context.Context, call string, keys []string, try func(*table) (string, bool)) error {
	err := checkLimits(keys)
	if err == nil {
		err = l.medium.await(ctx, try)
	}
	return failure(call, keys, err)
}

// Set implements [Store].
func (l local) Set(ctx context.Context, key string, value []byte) error {
	return l.MultiSet(ctx, map[string][]byte{key: value})
}

// MultiSet implements [Store].
func (l local) MultiSet(ctx context.Context, values map[string][]byte) error {
	keys, list := unzip(values)
	return l.do(ctx, "set", keys, list, func(t *table) error {
		for i, key := range keys {
			t.set(key, bytes.Clone(list[i]))
		}
		return nil
	})
}

// Get implements [Store].
func (l local) Get(ctx context.Context, key string) ([]byte, error) {
	return only(l.MultiGet(ctx, key))
}

func only(values [][]byte, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return values[0], nil
}

// TryGet implements [Store].
func (l local) TryGet(ctx context.Context, key string) (value []byte, ok bool, err error) {
	err = l.look(ctx, "get", []string{key}, func(t *table) { value, ok = t.values[key] })
	return bytes.Clone(value), ok, err
}

// MultiGet implements [Store].
func (l local) MultiGet(ctx context.Context, keys ...string) (values [][]byte, err error) {
	err = l.block(ctx, "get", keys, func(t *table) (string, bool) {
		if key, lacking := firstLacking(keys, t.hasValue); lacking {
			return key, true
		}
		for _, key := range keys {
			values = append(values, bytes.Clone(t.values[key]))
		}
		return "", false
	})
	return values, err
}

// Add implements [Store].
func (l local) Add(ctx context.Context, key string, delta int64) (sum int64, err error) {
	err = l.do(ctx, "add to", []string{key}, nil, func(t *table) (err error) {
		sum, err = t.add(key, delta)
		return err
	})
	return sum, err
}

// Append implements [Store].
func (l local) Append(ctx context.Context, key string, value []byte) error {
	return l.do(ctx, "append to", []string{key}, [][]byte{value}, func(t *table) error { return t.append(key, value) })
}

// CompareAndSet implements [Store].
func (l local) CompareAndSet(ctx context.Context, key string, expected, desired []byte) (held []byte, err error) {
	err = l.do(ctx, "compare and set", []string{key}, [][]byte{expected, desired}, func(t *table) error {
		held, _ = t.compareAndSet(key, expected, bytes.Clone(desired))
		return nil
	})
	return bytes.Clone(held), err
}

// Delete implements [Store].
func (l local) Delete(ctx context.Context, key string) (existed bool, err error) {
	err = l.look(ctx, "delete", []string{key}, func(t *table) { existed = t.delete(key) })
	return existed, err
}

// Check implements [Store].
func (l local) Check(ctx context.Context, keys ...string) (all bool, err error) {
	err = l.look(ctx, "check", keys, func(t *table) {
		_, lacking := firstLacking(keys, t.hasValueOrQueue)
		all = !lacking
	})
	return all, err
}

// Wait implements [Store].
func (l local) Wait(ctx context.Context, keys ...string) error {
	return l.block(ctx, "wait for", keys, func(t *table) (string, bool) { return firstLacking(keys, t.hasValueOrQueue) })
}

// List implements [Store].
func (l local) List(ctx context.Context) (keys []string, err error) {
	err = l.look(ctx, "list", nil, func(t *table) { keys = t.keys() })
	return keys, err
}

// Count implements [Store].
func (l local) Count(ctx context.Context) (n int, err error) {
	err = l.look(ctx, "count", nil, func(t *table) { n = len(t.values) })
	return n, err
}

// Push implements [Store].
func (l local) Push(ctx context.Context, queue string, value []byte) error {
	return l.do(ctx, "push to", []string{queue}, [][]byte{value}, func(t *table) error {
		t.push(queue, bytes.Clone(value))
		return nil
	})
}

// Pop implements [Store].
func (l local) Pop(ctx context.Context, queue string) (value []byte, err error) {
	err = l.block(ctx, "pop from", []string{queue}, func(t *table) (string, bool) {
		var n int
		value, n = t.pop(queue)
		return queue, n == 0
	})
	return value, err
}

// TryPop implements [Store].
func (l local) TryPop(ctx context.Context, queue string) (value []byte, ok bool, err error) {
	var n int
	err = l.look(ctx, "pop from", []string{queue}, func(t *table) { value, n = t.pop(queue) })
	return value, n > 0, err
}

// QueueLen implements [Store].
func (l local) QueueLen(ctx context.Context, queue string) (n int, err error) {
	err = l.look(ctx, "measure", []string{queue}, func(t *table) { n = len(t.queues[queue]) })
	return n, err
}
