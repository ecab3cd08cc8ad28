package nccl

import (
	"math"

	"github.com/lockstep-go/lockstep/pg"
)

// A span is a run of bytes in host memory, or else in device memory.
type span struct {
	host   []byte
	device uintptr
	size   int
}

func spanOf(b pg.Buffer) span {
	if b.OnDevice() {
		return span{device: b.Address(), size: b.Size()}
	}
	return hostSpan(b.Bytes())
}

func hostSpan(memory []byte) span { return span{host: memory, size: len(memory)} }

// clip returns as much of size bytes at from as s has.
func (s span) clip(from, size int) span {
	if size = min(size, s.size-from); size <= 0 {
		return span{}
	}
	if s.host != nil {
		return hostSpan(s.host[from:][:size])
	}
	return span{device: s.device + uintptr(from), size: size}
}

// cut returns n consecutive parts of size bytes, of which the last may be short or empty.
func (s span) cut(n, size int) []span {
	parts := make([]span, n)
	for i := range parts {
		parts[i] = s.clip(i*size, size)
	}
	return parts
}

// only returns n parts, all empty but the one at index.
func (s span) only(index, n int) []span {
	parts := make([]span, n)
	parts[index] = s
	return parts
}

// exchange is the kind of task that is made of sends and receives.
const exchange = pg.KindAllToAll

// A task is an operation in NCCL's terms.
type task struct {
	kind pg.Kind
	// ins are read and outs are written. Where there is one for each rank, they are in rank order.
	ins, outs []span
	// size is the length in bytes of a whole part, the same on all ranks, except in an exchange.
	size int
	root int
	arithmetic
}

func newExchange(ins, outs []span) task {
	t := task{kind: exchange, ins: ins, outs: outs, arithmetic: asBytes()}
	for peer := range ins {
		t.size = max(t.size, ins[peer].size, outs[peer].size)
	}
	return t
}

// newTask describes one rank's part in op. Gather, scatter and all-to-all are exchanges, as they are inside
// the releases of NCCL that have them.
func newTask(op pg.Op, a arithmetic, rank, ranks int) task {
	in, out, none := spanOf(op.In), spanOf(op.Out), make([]span, ranks)
	isRoot := rank == op.Peer
	t := task{kind: op.Kind, ins: []span{in}, outs: []span{out}, size: in.size, root: op.Peer, arithmetic: a}
	switch {
	case op.Kind == pg.KindAllGather:
		t.outs = out.cut(ranks, in.size)
	case op.Kind == pg.KindReduceScatter:
		t.ins, t.size = in.cut(ranks, out.size), out.size
	case op.Kind == pg.KindGather && isRoot:
		return newExchange(in.only(op.Peer, ranks), out.cut(ranks, in.size))
	case op.Kind == pg.KindGather:
		return newExchange(in.only(op.Peer, ranks), none)
	case op.Kind == pg.KindScatter && isRoot:
		return newExchange(in.cut(ranks, out.size), out.only(op.Peer, ranks))
	case op.Kind == pg.KindScatter:
		return newExchange(none, out.only(op.Peer, ranks))
	case op.Kind == pg.KindAllToAll:
		width := op.In.DType().Size()
		return newExchange(in.split(op.InSplits, width, ranks), out.split(op.OutSplits, width, ranks))
	}
	return t
}

// split cuts s by counts of elements, or evenly if there are none.
func (s span) split(counts []int, width, ranks int) []span {
	if counts == nil {
		return s.cut(ranks, s.size/ranks)
	}
	parts, from := make([]span, ranks), 0
	for rank, count := range counts {
		parts[rank] = s.clip(from, count*width)
		from += count * width
	}
	return parts
}

// arithmetic is how NCCL is to read and combine a task's bytes.
type arithmetic struct {
	element dataType
	width   int
	op      redOp
	// factor, unless nil, replaces op with a sum of multiples, and holds the bits of an element.
	factor *uint64
}

func asBytes() arithmetic { return arithmetic{element: typeUint8, width: 1} }

// arithmeticOf returns false for a reduction that NCCL lacks.
func arithmeticOf(op pg.Op) (arithmetic, bool) {
	if op.Reduce == 0 {
		return asBytes(), true
	}
	t := op.In.DType()
	element, width, ok := elementOf(t)
	a := arithmetic{element: element, width: width}
	switch r := op.Reduce; {
	case r == pg.Max, t == pg.Bool && (r == pg.Sum || r == pg.BitOr):
		a.op = opMax
	case r == pg.Min, t == pg.Bool && (r == pg.Product || r == pg.BitAnd):
		a.op = opMin
	case r == pg.Sum:
		a.op = opSum
	case r == pg.Product:
		a.op = opProduct
	case r == pg.Avg:
		a.op = opAvg
	case r == pg.PreMulSum:
		a.factor = new(factorBits(t, op.Factor))
	default:
		ok = false
	}
	return a, ok
}

func elementOf(t pg.DType) (element dataType, width int, ok bool) {
	switch t {
	case pg.Float32, pg.Complex64:
		return typeFloat32, 4, true
	case pg.Float64, pg.Complex128:
		return typeFloat64, 8, true
	case pg.Float16:
		return typeFloat16, 2, true
	case pg.BFloat16:
		return typeBFloat16, 2, true
	case pg.Int8:
		return typeInt8, 1, true
	case pg.Uint8, pg.Bool:
		return typeUint8, 1, true
	case pg.Int32:
		return typeInt32, 4, true
	case pg.Uint32:
		return typeUint32, 4, true
	case pg.Int64:
		return typeInt64, 8, true
	case pg.Uint64:
		return typeUint64, 8, true
	}
	return 0, 0, false
}

// factorBits rounds factor to t. NCCL reads the low bytes, on the little-endian machines that it runs on.
func factorBits(t pg.DType, factor float64) uint64 {
	switch t {
	case pg.Float16:
		return uint64(pg.ToF16(float32(factor)))
	case pg.BFloat16:
		return uint64(pg.ToBF16(float32(factor)))
	case pg.Float32:
		return uint64(math.Float32bits(float32(factor)))
	}
	return math.Float64bits(factor)
}

func isHalf(t pg.DType) bool { return t == pg.Float16 || t == pg.BFloat16 }
