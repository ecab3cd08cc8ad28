package store

import (
	"bytes"
	"maps"
	"regexp"
	"slices"
	"strconv"
)

type changeKind byte

// These numbers are part of the file store's format.
const (
	changeSet changeKind = iota + 1
	changeAppend
	changeDelete
	changePush
	changePop
)

type change struct {
	kind  changeKind
	key   string
	value []byte
}

// A table is the content of a store and the rules for changing it, with no locking or waiting. It keeps the slices
// that it is given and never overwrites their bytes, so a reader may use one after the lock is released.
type table struct {
	values map[string][]byte
	queues map[string][][]byte
	// changes lists what happened since its owner last emptied it.
	changes []change
}

func newTable() *table {
	return &table{values: map[string][]byte{}, queues: map[string][][]byte{}}
}

func (t *table) apply(c change) {
	switch c.kind {
	case changeSet:
		t.values[c.key] = c.value
	case changeAppend:
		t.values[c.key] = append(t.values[c.key], c.value...)
	case changeDelete:
		delete(t.values, c.key)
	case changePush:
		t.queues[c.key] = append(t.queues[c.key], c.value)
	case changePop:
		if queue := t.queues[c.key]; len(queue) > 1 {
			queue[0] = nil
			t.queues[c.key] = queue[1:]
		} else {
			delete(t.queues, c.key)
		}
	}
}

func (t *table) change(kind changeKind, key string, value []byte) {
	c := change{kind, key, value}
	t.apply(c)
	t.changes = append(t.changes, c)
}

func (t *table) set(key string, value []byte)  { t.change(changeSet, key, value) }
func (t *table) push(key string, value []byte) { t.change(changePush, key, value) }

func (t *table) append(key string, value []byte) error {
	if n := len(t.values[key]) + len(value); n > MaxValueBytes {
		return tooLarge("bytes in a value", n, MaxValueBytes)
	}
	t.change(changeAppend, key, value)
	return nil
}

func (t *table) add(key string, delta int64) (int64, error) {
	n, err := parseCounter(t.values[key])
	if err != nil {
		return 0, err
	}
	t.set(key, strconv.AppendInt(nil, n+delta, 10))
	return n + delta, nil
}

// compareAndSet returns what key holds afterwards, and whether it exists.
func (t *table) compareAndSet(key string, expected, desired []byte) ([]byte, bool) {
	held, ok := t.values[key]
	if !bytes.Equal(held, expected) {
		return held, ok
	}
	t.set(key, desired)
	return desired, true
}

func (t *table) delete(key string) bool {
	ok := t.hasValue(key)
	if ok {
		t.change(changeDelete, key, nil)
	}
	return ok
}

// pop also returns the queue's length beforehand.
func (t *table) pop(key string) ([]byte, int) {
	queue := t.queues[key]
	if len(queue) == 0 {
		return nil, 0
	}
	front := queue[0]
	t.change(changePop, key, nil)
	return front, len(queue)
}

func (t *table) hasValue(key string) bool {
	_, ok := t.values[key]
	return ok
}

func (t *table) hasValueOrQueue(key string) bool { return t.hasValue(key) || len(t.queues[key]) > 0 }

func (t *table) keys() []string { return slices.Sorted(maps.Keys(t.values)) }

// firstLacking returns the first of keys that fails has, if there is one.
func firstLacking(keys []string, has func(string) bool) (string, bool) {
	for _, key := range keys {
		if !has(key) {
			return key, true
		}
	}
	return "", false
}

// Like C's strtoll, which PyTorch uses, a counter may have space before it and anything after it.
var counterPattern = regexp.MustCompile(`^[\s\v]*([+-]?[0-9]+)`)

func parseCounter(value []byte) (int64, error) {
	if len(value) == 0 {
		return 0, nil
	}
	match := counterPattern.FindSubmatch(value)
	if match == nil {
		return 0, ErrNotNumber
	}
	n, err := strconv.ParseInt(string(match[1]), 10, 64)
	if err != nil {
		return 0, ErrNotNumber
	}
	return n, nil
}
