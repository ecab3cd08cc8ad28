package store

import (
	"context"
	"strings"
)

// WithPrefix returns a view of s in which the key k stands for prefix + "/" + k, as in PyTorch's PrefixStore. The view
// lists and counts only its own keys. Closing it ends its own calls and leaves s open.
func WithPrefix(s Store, prefix string) Store {
	open, shut := context.WithCancel(context.Background())
	return &prefixed{s, prefix + "/", open, shut}
}

type prefixed struct {
	inner  Store
	prefix string
	open   context.Context // ends at Close
	shut   context.CancelFunc
}

// whileOpen runs f with a context that also ends when open does, and then reports ErrClosed.
func whileOpen(ctx, open context.Context, f func(context.Context) error) error {
	if open.Err() != nil {
		return ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(open, cancel)()
	err := f(ctx)
	if err != nil && open.Err() != nil {
		return ErrClosed
	}
	return err
}

func forward[T any](ctx context.Context, p *prefixed, f func(context.Context) (T, error)) (result T, err error) {
	err = whileOpen(ctx, p.open, func(ctx context.Context) (err error) {
		result, err = f(ctx)
		return err
	})
	return result, err
}

func withPrefix(prefix string, keys []string) []string {
	full := make([]string, len(keys))
	for i, key := range keys {
		full[i] = prefix + key
	}
	return full
}

// withoutPrefix keeps the keys that have the prefix, and strips it.
func withoutPrefix(prefix string, keys []string) []string {
	var own []string
	for _, key := range keys {
		if rest, ok := strings.CutPrefix(key, prefix); ok {
			own = append(own, rest)
		}
	}
	return own
}

func (p *prefixed) Set(ctx context.Context, key string, value []byte) error {
	return whileOpen(ctx, p.open, func(ctx context.Context) error { return p.inner.Set(ctx, p.prefix+key, value) })
}

func (p *prefixed) MultiSet(ctx context.Context, values map[string][]byte) error {
	full := make(map[string][]byte, len(values))
	for key, value := range values {
		full[p.prefix+key] = value
	}
	return whileOpen(ctx, p.open, func(ctx context.Context) error { return p.inner.MultiSet(ctx, full) })
}

func (p *prefixed) Get(ctx context.Context, key string) ([]byte, error) {
	return forward(ctx, p, func(ctx context.Context) ([]byte, error) { return p.inner.Get(ctx, p.prefix+key) })
}

func (p *prefixed) TryGet(ctx context.Context, key string) (value []byte, ok bool, err error) {
	err = whileOpen(ctx, p.open, func(ctx context.Context) (err error) {
		value, ok, err = p.inner.TryGet(ctx, p.prefix+key)
		return err
	})
	return value, ok, err
}

func (p *prefixed) MultiGet(ctx context.Context, keys ...string) ([][]byte, error) {
	return forward(ctx, p, func(ctx context.Context) ([][]byte, error) {
		return p.inner.MultiGet(ctx, withPrefix(p.prefix, keys)...)
	})
}

func (p *prefixed) Add(ctx context.Context, key string, delta int64) (int64, error) {
	return forward(ctx, p, func(ctx context.Context) (int64, error) { return p.inner.Add(ctx, p.prefix+key, delta) })
}

func (p *prefixed) Append(ctx context.Context, key string, value []byte) error {
	return whileOpen(ctx, p.open, func(ctx context.Context) error { return p.inner.Append(ctx, p.prefix+key, value) })
}

func (p *prefixed) CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, error) {
	return forward(ctx, p, func(ctx context.Context) ([]byte, error) {
		return p.inner.CompareAndSet(ctx, p.prefix+key, expected, desired)
	})
}

func (p *prefixed) Delete(ctx context.Context, key string) (bool, error) {
	return forward(ctx, p, func(ctx context.Context) (bool, error) { return p.inner.Delete(ctx, p.prefix+key) })
}

func (p *prefixed) Check(ctx context.Context, keys ...string) (bool, error) {
	return forward(ctx, p, func(ctx context.Context) (bool, error) { return p.inner.Check(ctx, withPrefix(p.prefix, keys)...) })
}

func (p *prefixed) Wait(ctx context.Context, keys ...string) error {
	return whileOpen(ctx, p.open, func(ctx context.Context) error { return p.inner.Wait(ctx, withPrefix(p.prefix, keys)...) })
}

func (p *prefixed) List(ctx context.Context) ([]string, error) {
	keys, err := forward(ctx, p, p.inner.List)
	return withoutPrefix(p.prefix, keys), err
}

func (p *prefixed) Count(ctx context.Context) (int, error) {
	keys, err := p.List(ctx)
	return len(keys), err
}

func (p *prefixed) Push(ctx context.Context, queue string, value []byte) error {
	return whileOpen(ctx, p.open, func(ctx context.Context) error { return p.inner.Push(ctx, p.prefix+queue, value) })
}

func (p *prefixed) Pop(ctx context.Context, queue string) ([]byte, error) {
	return forward(ctx, p, func(ctx context.Context) ([]byte, error) { return p.inner.Pop(ctx, p.prefix+queue) })
}

func (p *prefixed) TryPop(ctx context.Context, queue string) (value []byte, ok bool, err error) {
	err = whileOpen(ctx, p.open, func(ctx context.Context) (err error) {
		value, ok, err = p.inner.TryPop(ctx, p.prefix+queue)
		return err
	})
	return value, ok, err
}

func (p *prefixed) QueueLen(ctx context.Context, queue string) (int, error) {
	return forward(ctx, p, func(ctx context.Context) (int, error) { return p.inner.QueueLen(ctx, p.prefix+queue) })
}

func (p *prefixed) Close() error {
	p.shut()
	return nil
}
