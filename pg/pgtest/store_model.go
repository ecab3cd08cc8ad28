package pgtest

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/lockstep-go/lockstep/pg/store"
)

// A storeModel makes random calls on a store and the same changes to plain maps, and compares the answers.
type storeModel struct {
	storeCase
	values map[string]string
	queues map[string][]string
}

func (c storeCase) matchesSerialModel() {
	m := storeModel{c, map[string]string{}, map[string][]string{}}
	keys := []string{"a", "b", "", "/", "a/b", "\x00\xff\n"}
	values := []string{"", "x", "y\x00\xff", "7", "-3"}
	steps := []func(s store.Store, key, value, other string){m.set, m.add, m.compareAndSet, m.remove, m.read, m.push, m.pop, m.list}
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from []string) string { return from[random.IntN(len(from))] }
	for range 600 {
		steps[random.IntN(len(steps))](c.handle(random.IntN(2)), pick(keys), pick(values), pick(values))
	}
}

func (m storeModel) set(s store.Store, key, value, other string) {
	switch other {
	case "":
		m.NoError(s.MultiSet(m.ctx, map[string][]byte{key: []byte(value), key + "2": nil}))
		m.values[key+"2"] = ""
	case "x":
		m.NoError(s.Append(m.ctx, key, []byte(other)))
		value = m.values[key] + other
	default:
		m.NoError(s.Set(m.ctx, key, []byte(value)))
	}
	m.values[key] = value
}

func (m storeModel) add(s store.Store, key, value, _ string) {
	held, delta := m.values[key], int64(len(value))-1
	digits := held
	for len(digits) > 0 && digits[len(digits)-1] == 'x' {
		digits = digits[:len(digits)-1]
	}
	before, notNumber := strconv.ParseInt(digits, 10, 64)
	sum, err := s.Add(m.ctx, key, delta)
	if held != "" && notNumber != nil {
		m.ErrorIs(err, store.ErrNotNumber, "adding to %q", held)
		return
	}
	m.NoError(err, "adding to %q", held)
	m.Equal(before+delta, sum)
	m.values[key] = strconv.FormatInt(sum, 10)
}

func (m storeModel) compareAndSet(s store.Store, key, desired, expected string) {
	if m.values[key] == expected {
		m.values[key] = desired
	}
	held, err := s.CompareAndSet(m.ctx, key, []byte(expected), []byte(desired))
	m.NoError(err)
	m.Equal(m.values[key], string(held), "after swapping %q for %q", expected, desired)
}

func (m storeModel) remove(s store.Store, key, _, _ string) {
	_, want := m.values[key]
	delete(m.values, key)
	existed, err := s.Delete(m.ctx, key)
	m.NoError(err)
	m.Equal(want, existed)
}

func (m storeModel) read(s store.Store, key, _, _ string) {
	want, exists := m.values[key]
	got, ok, err := s.TryGet(m.ctx, key)
	m.NoError(err)
	m.Equal(exists, ok)
	m.Equal(want, string(got))

	present, err := s.Check(m.ctx, key)
	m.NoError(err)
	m.Equal(exists || len(m.queues[key]) > 0, present)
	if present {
		m.NoError(s.Wait(m.ctx, key))
	}
}

func (m storeModel) push(s store.Store, key, value, _ string) {
	m.NoError(s.Push(m.ctx, key, []byte(value)))
	m.queues[key] = append(m.queues[key], value)
	n, err := s.QueueLen(m.ctx, key)
	m.NoError(err)
	m.Equal(len(m.queues[key]), n)
}

func (m storeModel) pop(s store.Store, key, _, _ string) {
	got, ok, err := s.TryPop(m.ctx, key)
	m.NoError(err)
	m.Equal(len(m.queues[key]) > 0, ok)
	if ok {
		m.Equal(m.queues[key][0], string(got))
		m.queues[key] = m.queues[key][1:]
	}
}

func (m storeModel) list(s store.Store, _, _, _ string) {
	want := slices.Sorted(maps.Keys(m.values))
	keys, err := s.List(m.ctx)
	m.NoError(err)
	m.True(slices.Equal(want, keys), "listed %q, want %q", keys, want)
	n, err := s.Count(m.ctx)
	m.NoError(err)
	m.Equal(len(want), n)

	values, err := s.MultiGet(m.ctx, want...)
	m.NoError(err)
	m.Len(values, len(want))
	for i, key := range want {
		m.Equal(m.values[key], string(values[i]))
	}
}
