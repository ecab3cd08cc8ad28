package pgtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/lockstep-go/lockstep/pg"
)

// guardCount elements on each side of every buffer show a write outside it.
const guardCount = 3

// A trial is one collective with data that every rank can work out from the seed.
type trial struct {
	seed    uint64
	kind    pg.Kind
	dtype   pg.DType
	reduce  pg.ReduceOp
	count   int // for each rank, where the operation has parts
	root    int
	alloc   bool // this rank takes its buffers from Alloc, as all do if any does
	heap    bool // but then uses ordinary memory after all
	inPlace bool
	uneven  bool
}

func (tr trial) String() string {
	return fmt.Sprintf("%v of %v[%d], reduction %v, root %d, alloc %t, in place %t, uneven %t, seed %d",
		tr.kind, tr.dtype, tr.count, tr.reduce, tr.root, tr.alloc && !tr.heap, tr.inPlace, tr.uneven, tr.seed)
}

// checker runs one rank's side of the checks.
type checker struct {
	*pg.Group
	Options
}

// isGo reports whether the backend makes the promises of the Go backends.
func (c checker) isGo() bool {
	_, monitor := c.Backends()[0].(pg.Monitor)
	return monitor && c.Upload == nil
}

// excuse drops the error of a call that the backend is allowed to refuse, and reports whether the call ran.
func (c checker) excuse(err error, ops ...pg.Op) (ran bool, _ error) {
	if errors.Is(err, pg.ErrUnsupported) && c.MayRefuse != nil && slices.ContainsFunc(ops, c.MayRefuse) {
		return false, nil
	}
	return err == nil, err
}

// placed is test data in the memory under test, between guards.
type placed struct {
	pg.Buffer
	whole pg.Buffer
}

func guardOf(t pg.DType) []byte { return bytes.Repeat([]byte{1}, guardCount*t.Size()) }

func (c checker) place(ctx context.Context, tr trial, data []byte) (p placed, err error) {
	n := len(data)/tr.dtype.Size() + 2*guardCount
	if tr.alloc && c.Upload == nil {
		if p.whole, err = c.Alloc(ctx, tr.dtype, n); err != nil {
			return p, err
		}
		if bytes.Count(p.whole.Bytes(), []byte{0}) != p.whole.Size() {
			return p, errors.New("memory from Alloc is not zeroed")
		}
	}
	if !tr.alloc || tr.heap || c.Upload != nil {
		if err = p.whole.Free(); err == nil {
			p.whole, err = pg.NewBuffer(tr.dtype, n)
		}
	}
	if err != nil {
		return p, err
	}
	at := 0
	for _, section := range [][]byte{guardOf(tr.dtype), data, guardOf(tr.dtype)} {
		at += copy(p.whole.Bytes()[at:], section)
	}
	if c.Upload != nil {
		p.whole, err = c.Upload(c.Group, p.whole)
	}
	if err == nil {
		p.Buffer, err = p.whole.Slice(guardCount, n-guardCount)
	}
	return p, err
}

// expect compares p and its guards with want, and frees it.
func (c checker) expect(p placed, want []byte, tolerance float64) error {
	host := p.whole
	if c.Upload != nil {
		var err error
		if host, err = c.Download(c.Group, p.whole); err != nil {
			return err
		}
	}
	err := errors.New("memory next to the buffer was written")
	if rest, ok := bytes.CutPrefix(host.Bytes(), guardOf(p.DType())); ok {
		if got, ok := bytes.CutSuffix(rest, guardOf(p.DType())); ok {
			err = differ(p.DType(), got, want, tolerance)
		}
	}
	return errors.Join(err, p.whole.Free())
}

// split is how many elements one rank sends another in an all-to-all.
func (tr trial) split(from, to int) int {
	if !tr.uneven {
		return tr.count
	}
	random := rand.New(rand.NewPCG(tr.seed, uint64(from<<20|to)))
	return random.IntN(tr.count+1) * min(random.IntN(4), 1)
}

func (tr trial) inputCount(rank, size int) (n int) {
	if tr.kind != pg.KindScatter && tr.kind != pg.KindReduceScatter && tr.kind != pg.KindAllToAll {
		return tr.count
	}
	for to := range size {
		n += tr.split(rank, to)
	}
	return n
}

func (tr trial) input(rank, size int) []byte {
	n := tr.inputCount(rank, size)
	return tile(pattern(tr.seed, rank, tr.dtype, tr.reduce, n), n*tr.dtype.Size())
}

// output is the serial reference: what the operation writes on rank, or nil if nothing.
func (tr trial) output(rank, size int) (out []byte) {
	part := tr.count * tr.dtype.Size()
	switch tr.kind {
	case pg.KindBroadcast:
		return tr.input(tr.root, size)
	case pg.KindScatter:
		return tr.input(tr.root, size)[rank*part:][:part]
	case pg.KindAllGather, pg.KindGather:
		for from := range size {
			out = append(out, tr.input(from, size)...)
		}
	case pg.KindAllToAll:
		for from := range size {
			data := tr.input(from, size)
			for to := range rank {
				data = data[tr.split(from, to)*tr.dtype.Size():]
			}
			out = append(out, data[:tr.split(from, rank)*tr.dtype.Size()]...)
		}
	default:
		n, patterns := tr.inputCount(rank, size), make([][]byte, size)
		for from := range patterns {
			patterns[from] = pattern(tr.seed, from, tr.dtype, tr.reduce, n)
		}
		if out = tile(fold(patterns, tr.dtype, tr.reduce), n*tr.dtype.Size()); tr.kind == pg.KindReduceScatter {
			out = out[rank*part:][:part]
		}
	}
	return out
}

// prepare returns this rank's Op for a trial, and the check of its buffers afterwards.
func (c checker) prepare(ctx context.Context, tr trial) (op pg.Op, verify func(ran bool) error, err error) {
	rank, size := c.Rank(), c.Size()
	input, output := tr.input(rank, size), tr.output(rank, size)
	var untouched []byte // the second buffer before the call, for the kinds that have one
	if tr.kind > pg.KindReduce {
		untouched = bytes.Repeat([]byte{1}, len(output))
	}
	if tr.kind == pg.KindAllToAll {
		tr.alloc = false // sizes differ by rank
	}
	ownPart := rank * tr.count * tr.dtype.Size()
	gatherInPlace, scatterInPlace := tr.inPlace && tr.kind == pg.KindAllGather, tr.inPlace && tr.kind == pg.KindReduceScatter
	if gatherInPlace {
		copy(untouched[ownPart:], input)
	}
	in, err := c.place(ctx, tr, input)
	if err != nil {
		return op, nil, err
	}
	out, err := c.place(ctx, tr, untouched)
	if err != nil {
		return op, nil, err
	}

	from, to, wantIn, wantOut := in.Buffer, out.Buffer, input, output
	switch writes := rank == tr.root; {
	case tr.kind == pg.KindBroadcast, tr.kind == pg.KindAllReduce, tr.kind == pg.KindReduce && writes:
		wantIn, wantOut = output, untouched
	case tr.kind == pg.KindReduce, tr.kind == pg.KindGather && !writes:
		to, wantOut = pg.Buffer{}, untouched
	case tr.kind == pg.KindScatter && !writes:
		from = pg.Buffer{}
	case gatherInPlace:
		from, err = to.Slice(rank*tr.count, (rank+1)*tr.count)
	case scatterInPlace:
		to, err = from.Slice(rank*tr.count, (rank+1)*tr.count)
		wantIn, wantOut = slices.Concat(input[:ownPart], output, input[ownPart+len(output):]), untouched
	}
	return tr.op(to, from, rank, size), func(ran bool) error {
		tolerance := 0.0
		if !ran {
			wantIn, wantOut = input, untouched
		} else if tr.reduce == pg.Avg {
			tolerance = roundingOf(tr.dtype, size)
		}
		return errors.Join(c.expect(in, wantIn, tolerance), c.expect(out, wantOut, tolerance))
	}, err
}

func (tr trial) op(out, in pg.Buffer, rank, size int) (op pg.Op) {
	switch tr.kind {
	case pg.KindBroadcast:
		return pg.BroadcastOp(in, tr.root)
	case pg.KindAllGather:
		return pg.AllGatherOp(out, in)
	case pg.KindGather:
		return pg.GatherOp(out, in, tr.root)
	case pg.KindScatter:
		return pg.ScatterOp(out, in, tr.root)
	case pg.KindAllToAll:
		var outSplits, inSplits []int
		for peer := 0; tr.uneven && peer < size; peer++ {
			outSplits, inSplits = append(outSplits, tr.split(peer, rank)), append(inSplits, tr.split(rank, peer))
		}
		return pg.AllToAllOp(out, in, outSplits, inSplits)
	case pg.KindAllReduce:
		op = pg.AllReduceOp(in, tr.reduce)
	case pg.KindReduce:
		op = pg.ReduceToOp(in, tr.reduce, tr.root)
	default:
		op = pg.ReduceScatterOp(out, in, tr.reduce)
	}
	if tr.reduce == pg.PreMulSum {
		op.Reduce = pg.Sum
		return op.PreMul(factorOf(rank))
	}
	return op
}

// run makes one call of the trials, or one for each, all in flight together.
func (c checker) run(ctx context.Context, coalesced bool, trials ...trial) error {
	ops, verifiers := make([]pg.Op, len(trials)), make([]func(bool) error, len(trials))
	for i, tr := range trials {
		var err error
		if ops[i], verifiers[i], err = c.prepare(ctx, tr); err != nil {
			return fmt.Errorf("%v: %w", tr, err)
		}
	}
	results := make([]error, len(ops))
	if coalesced {
		results = slices.Repeat([]error{c.Do(ctx, ops...)}, len(ops))
	} else {
		var works []*pg.Work
		for _, op := range ops {
			works = append(works, c.Start(ctx, op))
		}
		for i, work := range slices.Backward(works) {
			results[i] = work.Wait()
		}
	}
	for i, tr := range trials {
		call := ops
		if !coalesced {
			call = ops[i : i+1]
		}
		ran, err := c.excuse(results[i], call...)
		if err == nil {
			err = verifiers[i](ran)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", tr, err)
		}
	}
	return nil
}
