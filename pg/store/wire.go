package store

import (
	"bufio"
	"encoding/binary"
	"io"
	"slices"
)

// A query is the first byte of a request in PyTorch's protocol. Replies carry no type and there is none for errors:
// a server that cannot serve a request hangs up.
type query byte

const (
	queryValidate query = iota
	querySet
	queryCompareSet
	queryGet
	queryAdd
	queryCheck
	queryWait
	queryNumKeys
	queryDelete
	queryAppend
	queryMultiGet
	queryMultiSet
	queryCancelWait
	queryPing
	queryPush
	queryPop
	queryQueueLen
	queryListKeys
	queryBarrier
)

const (
	validateMagic = 0x3C85F7CE

	replyReady     = 0 // to CHECK, WAIT and BARRIER
	replyNotReady  = 1
	replyCancelled = 1

	// wirePrefix is what clients put before a user's key. Servers treat keys as opaque.
	wirePrefix = "/"

	authPurpose = "store"
)

// An encoder leaves errors to its writer's Flush.
type encoder struct{ *bufio.Writer }

func (e encoder) u8(v byte) encoder     { _ = e.WriteByte(v); return e }
func (e encoder) query(q query) encoder { return e.u8(byte(q)) }
func (e encoder) count(n int) encoder   { return e.i64(int64(n)) }

func (e encoder) u32(v uint32) encoder {
	_, _ = e.Write(binary.LittleEndian.AppendUint32(e.AvailableBuffer(), v))
	return e
}

func (e encoder) i64(v int64) encoder {
	_, _ = e.Write(binary.LittleEndian.AppendUint64(e.AvailableBuffer(), uint64(v)))
	return e
}

func (e encoder) blob(b []byte) encoder {
	_, _ = e.count(len(b)).Write(b)
	return e
}

func (e encoder) key(key string) encoder {
	_, _ = e.count(len(key)).WriteString(key)
	return e
}

func (e encoder) keys(keys []string) encoder {
	e.count(len(keys))
	for _, key := range keys {
		e.key(key)
	}
	return e
}

// A decoder keeps its first error, after which it reads nothing and returns zeros. It refuses a length beyond the
// limits on sight, and otherwise allocates only as the bytes arrive.
type decoder struct {
	r   io.Reader
	err error
	// spent counts the bytes of keys and values in the current request. The server resets and bounds it.
	spent, budget uint64
	scratch       [8]byte
}

func (d *decoder) fixed(n int) []byte {
	if d.err == nil {
		_, d.err = io.ReadFull(d.r, d.scratch[:n])
	}
	if d.err != nil {
		clear(d.scratch[:])
	}
	return d.scratch[:n]
}

func (d *decoder) u8() byte    { return d.fixed(1)[0] }
func (d *decoder) u32() uint32 { return binary.LittleEndian.Uint32(d.fixed(4)) }
func (d *decoder) i64() int64  { return int64(binary.LittleEndian.Uint64(d.fixed(8))) }

func (d *decoder) length(what string, limit uint64) int {
	n := uint64(d.i64())
	if n > limit {
		d.err = tooLarge(what, n, limit)
		return 0
	}
	return int(n)
}

func (d *decoder) bytes(what string, limit uint64) []byte {
	n := d.length(what, limit)
	if d.spent += uint64(n); d.budget > 0 && d.spent > d.budget {
		d.err = tooLarge("bytes in a call", d.spent, d.budget)
	}
	b := []byte{}
	for len(b) < n && d.err == nil {
		have := len(b)
		step := min(n-have, max(have, 16<<10))
		b = slices.Grow(b, step)[:have+step]
		_, d.err = io.ReadFull(d.r, b[have:])
	}
	return b
}

func (d *decoder) blob() []byte { return d.bytes("bytes in a value", MaxValueBytes) }
func (d *decoder) key() string {
	return string(d.bytes("bytes in a key", uint64(MaxKeyBytes+len(wirePrefix))))
}

func (d *decoder) keys(limit uint64) []string {
	var keys []string
	for n := d.length("keys", limit); n > 0 && d.err == nil; n-- {
		keys = append(keys, d.key())
	}
	return keys
}
