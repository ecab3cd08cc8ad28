package pg

import "fmt"

// Kind is what an Op does.
type Kind uint8

// The kinds of Op that reach a Backend.
const (
	KindBarrier Kind = iota + 1
	KindBroadcast
	KindAllReduce
	KindReduce
	KindAllGather
	KindGather
	KindScatter
	KindReduceScatter
	KindAllToAll
	KindSend
	KindRecv
)

// kindSparse never reaches a backend: the Group builds it from allgathers.
const kindSparse Kind = 255

var kindNames = [...]string{
	KindBarrier: "barrier", KindBroadcast: "broadcast", KindAllReduce: "allreduce", KindReduce: "reduce",
	KindAllGather: "allgather", KindGather: "gather", KindScatter: "scatter", KindReduceScatter: "reduce-scatter",
	KindAllToAll: "all-to-all", KindSend: "send", KindRecv: "receive",
}

func (k Kind) String() string {
	switch {
	case k == kindSparse:
		return "sparse allreduce"
	case k < KindBarrier || k > KindRecv:
		return fmt.Sprintf("Kind(%d)", uint8(k))
	}
	return kindNames[k]
}

func (k Kind) isMessage() bool { return k == KindSend || k == KindRecv }
func (k Kind) hasRoot() bool {
	return k == KindBroadcast || k == KindReduce || k == KindGather || k == KindScatter
}
func (k Kind) reduces() bool {
	return k == KindAllReduce || k == KindReduce || k == KindReduceScatter || k == kindSparse
}

// AnySource as the source of a receive accepts a message from whichever rank sends one.
const AnySource = -1

// An Op describes one operation for [Group.Start] or [Group.Do]. Make it with the function for its kind,
// whose arguments mean what they do in the Group method of the same name. The fields are for backends to read.
type Op struct {
	Kind   Kind
	Reduce ReduceOp
	// In is read and Out is written. They are the same buffer in broadcast, allreduce and reduce.
	// Off the root, a gather's Out and a scatter's In are to be ignored.
	In, Out Buffer
	// Peer is the root, or the other end of a message.
	Peer int
	Tag  int
	// Factor is this rank's multiplier under PreMulSum.
	Factor float64
	// InSplits and OutSplits count the elements to and from each rank in an uneven all-to-all, and are nil otherwise.
	InSplits, OutSplits []int

	preMultiplied ReduceOp // the reduction that PreMul replaced
	sparse        *Sparse
}

// BarrierOp describes [Group.Barrier].
func BarrierOp() Op { return Op{Kind: KindBarrier} }

// BroadcastOp describes [Group.Broadcast].
func BroadcastOp(b Buffer, root int) Op { return Op{Kind: KindBroadcast, In: b, Out: b, Peer: root} }

// AllReduceOp describes [Group.AllReduce].
func AllReduceOp(b Buffer, op ReduceOp) Op { return Op{Kind: KindAllReduce, In: b, Out: b, Reduce: op} }

// ReduceToOp describes [Group.Reduce].
func ReduceToOp(b Buffer, op ReduceOp, root int) Op {
	return Op{Kind: KindReduce, In: b, Out: b, Reduce: op, Peer: root}
}

// AllGatherOp describes [Group.AllGather].
func AllGatherOp(out, in Buffer) Op { return Op{Kind: KindAllGather, In: in, Out: out} }

// GatherOp describes [Group.Gather].
func GatherOp(out, in Buffer, root int) Op { return Op{Kind: KindGather, In: in, Out: out, Peer: root} }

// ScatterOp describes [Group.Scatter].
func ScatterOp(out, in Buffer, root int) Op {
	return Op{Kind: KindScatter, In: in, Out: out, Peer: root}
}

// ReduceScatterOp describes [Group.ReduceScatter].
func ReduceScatterOp(out, in Buffer, op ReduceOp) Op {
	return Op{Kind: KindReduceScatter, In: in, Out: out, Reduce: op}
}

// AllToAllOp describes [Group.AllToAll].
func AllToAllOp(out, in Buffer, outSplits, inSplits []int) Op {
	return Op{Kind: KindAllToAll, In: in, Out: out, InSplits: inSplits, OutSplits: outSplits}
}

// SparseAllReduceOp describes [Group.SparseAllReduce].
func SparseAllReduceOp(s *Sparse, op ReduceOp) Op {
	described := Op{Kind: kindSparse, Reduce: op, sparse: s}
	if s != nil {
		described.In = s.Values
	}
	return described
}

// SendOp describes [Group.Send].
func SendOp(b Buffer, to, tag int) Op { return Op{Kind: KindSend, In: b, Peer: to, Tag: tag} }

// RecvOp describes [Group.Recv].
func RecvOp(b Buffer, from, tag int) Op { return Op{Kind: KindRecv, Out: b, Peer: from, Tag: tag} }

// PreMul turns a Sum into a PreMulSum, in which this rank's elements count factor times.
// All ranks must use PreMul, each with a factor of its own.
func (o Op) PreMul(factor float64) Op {
	o.preMultiplied, o.Reduce, o.Factor = o.Reduce, PreMulSum, factor
	return o
}

// shared returns the buffer whose type and count all ranks must agree on.
func (o *Op) shared() *Buffer {
	if o.Kind == KindScatter || o.Kind == KindRecv {
		return &o.Out
	}
	return &o.In
}

func (o Op) String() string {
	switch o.Kind {
	case KindSend:
		return fmt.Sprintf("send %v to rank %d tag %d", o.In, o.Peer, o.Tag)
	case KindRecv:
		if o.Peer == AnySource {
			return fmt.Sprintf("receive %v from any rank tag %d", o.Out, o.Tag)
		}
		return fmt.Sprintf("receive %v from rank %d tag %d", o.Out, o.Peer, o.Tag)
	}
	return describe(o.Kind, o.shared().dtype, int64(o.shared().count), o.Reduce, o.Peer)
}

// describe words a collective. A negative count stands for one that differs by rank.
func describe(kind Kind, t DType, count int64, reduce ReduceOp, root int) string {
	text := kind.String()
	if count < 0 {
		text += fmt.Sprintf(" %v[uneven]", t)
	} else if kind != KindBarrier {
		text += fmt.Sprintf(" %v[%d]", t, count)
	}
	if kind.reduces() {
		text += " " + reduce.String()
	}
	if kind.hasRoot() {
		text += fmt.Sprint(" root ", root)
	}
	return text
}
