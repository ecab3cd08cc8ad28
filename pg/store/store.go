// Package store provides the key-value stores through which ranks find each other: in memory, in a file, over TCP in
// PyTorch's protocol, and under a prefix of another. [Control] builds small collectives on any of them.
package store

import (
	"context"
	"errors"
	"fmt"
)

// A Store is a map from keys to values that all ranks of a job share, with queues beside it.
//
// All methods are safe for concurrent use, and a call that waits never delays another. A change is visible to every
// user of the store once its call returns. Deadlines come from the context, whose error a call wraps when it gives
// up. A store keeps no slice that it is given, and the caller owns each slice that it returns.
//
// Queues have names of their own: only Check, Wait and the queue methods see them.
type Store interface {
	// Set stores value under key. An empty value counts as present.
	Set(ctx context.Context, key string, value []byte) error
	// MultiSet stores all the values in one step.
	MultiSet(ctx context.Context, values map[string][]byte) error
	// Get waits until key has a value, and returns it.
	Get(ctx context.Context, key string) ([]byte, error)
	// TryGet returns key's value without waiting, and whether there is one.
	TryGet(ctx context.Context, key string) ([]byte, bool, error)
	// MultiGet waits until all the keys have values, and returns them in the same order.
	MultiGet(ctx context.Context, keys ...string) ([][]byte, error)
	// Add adds delta to the decimal counter under key and returns the sum, which wraps at 64 bits. A missing or empty
	// value counts as 0, and one that does not start with a number gives ErrNotNumber.
	Add(ctx context.Context, key string, delta int64) (int64, error)
	// Append extends key's value, creating it if need be.
	Append(ctx context.Context, key string, value []byte) error
	// CompareAndSet stores desired if key holds expected; a missing key matches an empty expected. It returns what the
	// key holds afterwards, which is empty if the key is still missing.
	CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, error)
	// Delete removes key's value and reports whether there was one.
	Delete(ctx context.Context, key string) (bool, error)
	// Check reports whether every key has a value or names a queue that is not empty.
	Check(ctx context.Context, keys ...string) (bool, error)
	// Wait waits until Check would report true.
	Wait(ctx context.Context, keys ...string) error
	// List returns the keys that have values, sorted.
	List(ctx context.Context) ([]string, error)
	// Count returns how many keys List would return.
	Count(ctx context.Context) (int, error)

	// Push adds value at the back of a queue.
	Push(ctx context.Context, queue string, value []byte) error
	// Pop waits until it can take the value at the front of a queue.
	Pop(ctx context.Context, queue string) ([]byte, error)
	// TryPop takes the value at the front of a queue without waiting, and reports whether there was one.
	TryPop(ctx context.Context, queue string) ([]byte, bool, error)
	// QueueLen returns the number of values in a queue.
	QueueLen(ctx context.Context, queue string) (int, error)

	// Close releases this handle. Its waiting and later calls fail with ErrClosed. Closing twice does no harm.
	Close() error
}

// Limits of every store, inclusive. They are those of PyTorch's server, whose clients add one byte to each key.
const (
	MaxKeyBytes    = 8<<10 - 1
	MaxValueBytes  = 8 << 20
	MaxKeysPerCall = 128 << 10
	// MaxCallBytes bounds the keys and values of one call together.
	MaxCallBytes = 256 << 20
)

var (
	// ErrClosed is the error of a call on a closed store.
	ErrClosed = errors.New("store is closed")
	// ErrTooLarge is the error of a call beyond one of the limits. The store is unchanged.
	ErrTooLarge = errors.New("over the store's limit")
	// ErrNotNumber is the error of Add on a value that is not a counter. The value is unchanged.
	ErrNotNumber = errors.New("value is not a number")
)

func tooLarge[N int | uint64](what string, n, limit N) error {
	return fmt.Errorf("%w: %d %s, where at most %d are allowed", ErrTooLarge, n, what, limit)
}

// checkLimits validates the arguments of one call.
func checkLimits(keys []string, values ...[]byte) error {
	if len(keys) > MaxKeysPerCall {
		return tooLarge("keys", len(keys), MaxKeysPerCall)
	}
	total := 0
	for _, key := range keys {
		if len(key) > MaxKeyBytes {
			return tooLarge("bytes in a key", len(key), MaxKeyBytes)
		}
		total += len(key)
	}
	for _, value := range values {
		if len(value) > MaxValueBytes {
			return tooLarge("bytes in a value", len(value), MaxValueBytes)
		}
		total += len(value)
	}
	if total > MaxCallBytes {
		return tooLarge("bytes in a call", total, MaxCallBytes)
	}
	return nil
}

// failure says which call met err, if any did.
func failure(call string, keys []string, err error) error {
	switch {
	case err == nil:
		return nil
	case len(keys) == 0:
		return fmt.Errorf("store: %s: %w", call, err)
	case len(keys) == 1:
		return fmt.Errorf("store: %s %.200q: %w", call, keys[0], err)
	default:
		return fmt.Errorf("store: %s %.200q and %d more: %w", call, keys[0], len(keys)-1, err)
	}
}

// unzip lists a map's keys and values in matching order.
func unzip(m map[string][]byte) (keys []string, values [][]byte) {
	for key, value := range m {
		keys, values = append(keys, key), append(values, value)
	}
	return keys, values
}
