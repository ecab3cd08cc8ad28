package pg

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep-go/lockstep/internal/kernel"
	"github.com/lockstep-go/lockstep/pg/store"
)

// NewFake returns one rank of a group whose other ranks do not exist, so that one process can stand in for a large job.
// Calls are validated and recorded as usual, and behave as if every rank had passed the same data as this one.
// Where that says nothing (a receive, a scatter from another root, an uneven all-to-all), the output is zeroed;
// a broadcast from another root leaves the buffer as it is. The group must be closed.
func NewFake(rank, size int) (*Group, error) {
	return New(context.Background(), Config{Rank: rank, Size: size, Store: store.NewMemory(), Backend: fake{}, simulated: true})
}

// fake is its own Connector.
type fake struct{ rank, size int }

func (fake) Name() string { return "fake" }
func (fake) Abort(*Error) {}
func (fake) Close() error { return nil }

func (fake) Connect(_ context.Context, c Config) (Backend, error) { return fake{c.Rank, c.Size}, nil }

func (fake) Supports(op Op) error {
	if op.shared().remote {
		return errors.New("the fake backend takes host memory only")
	}
	return nil
}

func (f fake) Do(_ context.Context, call *Call) error {
	for i := range call.Ops {
		op := &call.Ops[i]
		in, out, root := op.In.Bytes(), op.Out.Bytes(), op.Peer == f.rank
		switch {
		case op.Kind == KindAllReduce, op.Kind == KindReduce && root:
			f.reduce(op, out, in)
		case op.Kind == KindReduceScatter:
			f.reduce(op, out, f.ownPart(in))
		case op.Kind == KindAllGather, op.Kind == KindGather && root:
			repeat(out, in)
		case op.Kind == KindAllToAll && op.InSplits == nil:
			repeat(out, f.ownPart(in))
		case op.Kind == KindScatter && root:
			copy(out, f.ownPart(in))
		case op.Kind == KindScatter, op.Kind == KindAllToAll:
			clear(out)
		}
	}
	return nil
}

func (f fake) Post(ops []Op) Pending {
	for i := range ops {
		clear(ops[i].Out.Bytes())
		if ops[i].Peer == AnySource {
			ops[i].Peer = (f.rank + 1) % f.size
		}
	}
	return func(context.Context) error { return nil }
}

func (f fake) ownPart(whole []byte) []byte {
	part := len(whole) / f.size
	return whole[f.rank*part:][:part]
}

func (f fake) reduce(op *Op, out, in []byte) {
	sources, factors := f.size, []float64(nil)
	switch op.Reduce {
	case Avg, Min, Max, BitAnd, BitOr:
		sources = 1
	case PreMulSum: // one pass however large the job, since gradients take this path
		sources, factors = 1, []float64{op.Factor * float64(f.size)}
	}
	kernel.Reduce(kernel.Type(op.In.dtype), kernel.Op(op.Reduce), [][]byte{out}, slices.Repeat([][]byte{in}, sources), factors)
}

func repeat(out, part []byte) {
	for ; len(out) > 0; out = out[len(part):] {
		copy(out, part)
	}
}
