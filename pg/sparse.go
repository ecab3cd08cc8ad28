package pg

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep-go/lockstep/internal/kernel"
)

// Sparse is some rows of a matrix whose other rows are zero.
type Sparse struct {
	// Rows holds the rows' indices, in any order. A row that appears twice counts as the sum.
	Rows []int64
	// Width is the number of elements in a row, the same on all ranks.
	Width int
	// Values is host memory that holds the rows one after another.
	Values Buffer
}

func (s *Sparse) validate(op ReduceOp) *Error {
	switch {
	case op != Sum && op != Avg && op != PreMulSum:
		return invalidf("a sparse allreduce can sum or average, not %v", op)
	case s.Values.remote:
		return unsupportedf("sparse values must be in host memory")
	case s.Width < 1 || s.Values.count%s.Width != 0 || s.Values.count/s.Width != len(s.Rows):
		return invalidf("%v is not %d rows of width %d", s.Values, len(s.Rows), s.Width)
	case len(s.Rows) > 0 && slices.Min(s.Rows) < 0:
		return invalidf("row %d is negative", slices.Min(s.Rows))
	}
	return nil
}

// row is one rank's values for one index.
type row struct {
	index  int64
	rank   int
	values []byte
}

// reduceSparse gathers every rank's rows and merges them in rank order, which gives the bits of a dense allreduce.
func (g *Group) reduceSparse(ctx context.Context, op *Op) *Error {
	s, size := op.sparse, g.Size()
	var repeats [][]byte // summed at once, so that half types round once
	own, err := s.merge(s.rowsOf(0, s.Rows, s.Values.Bytes()), func(out []byte, same []row) {
		repeats = repeats[:0]
		for _, r := range same {
			repeats = append(repeats, r.values)
		}
		kernel.Reduce(kernel.Type(s.Values.dtype), kernel.Op(Sum), [][]byte{out}, repeats, nil)
	})
	if err != nil {
		return g.core.fail(g.core.gaveUp(err))
	}

	staged := g.stage(fmt.Sprintf("sparse %v[%d] %v", s.Values.dtype, s.Width, op.Reduce))
	heads := make([]uint64, 2*size)
	head := []uint64{uint64(len(own.Rows)), math.Float64bits(op.Factor)}
	if err := staged.call(ctx, []Op{AllGatherOp(Of(heads), Of(head))}, nil); err != nil {
		return err
	}
	counts, factors := make([]int, size), make([]float64, size)
	for rank := range size {
		counts[rank], factors[rank] = int(heads[2*rank]), math.Float64frombits(heads[2*rank+1])
	}
	rows, failure := staged.gatherRows(ctx, &own, counts)
	if failure != nil {
		return failure
	}

	if op.Reduce != PreMulSum {
		factors = nil
	}
	// Without a row, nothing bounds the width.
	zeros, sources := make([]byte, min(len(rows), 1)*s.rowBytes()), make([][]byte, size)
	merged, err := s.merge(rows, func(out []byte, same []row) {
		for rank := range sources {
			sources[rank] = zeros
		}
		for _, r := range same {
			sources[r.rank] = r.values
		}
		kernel.Reduce(kernel.Type(s.Values.dtype), kernel.Op(op.Reduce), [][]byte{out}, sources, factors)
	})
	if err != nil {
		return g.core.fail(g.core.gaveUp(err))
	}
	*s = merged
	return nil
}

// gatherRows returns all ranks' rows. Each rank's share is padded to the longest on the way.
func (g *Group) gatherRows(ctx context.Context, own *Sparse, counts []int) ([]row, *Error) {
	most := slices.Max(counts)
	values, err := NewBuffer(own.Values.dtype, g.Size()*most*own.Width)
	if err != nil {
		return nil, g.core.fail(g.core.gaveUp(err))
	}
	indices := make([]int64, g.Size()*most)
	ownIndices := indices[g.Rank()*most:][:most]
	ownValues, _ := values.Slice(g.Rank()*most*own.Width, (g.Rank()+1)*most*own.Width) // in range by construction
	copy(ownIndices, own.Rows)
	copy(ownValues.Bytes(), own.Values.Bytes())
	if err := g.call(ctx, []Op{AllGatherOp(Of(indices), Of(ownIndices)), AllGatherOp(values, ownValues)}, nil); err != nil {
		return nil, err
	}
	var rows []row
	for rank, count := range counts {
		rows = append(rows, own.rowsOf(rank, indices[rank*most:][:count], values.Bytes()[rank*most*own.rowBytes():])...)
	}
	return rows, nil
}

func (s *Sparse) rowBytes() int { return s.Width * s.Values.dtype.Size() }

func (s *Sparse) rowsOf(rank int, indices []int64, values []byte) []row {
	rows := make([]row, len(indices))
	for i, index := range indices {
		rows[i] = row{index: index, rank: rank, values: values[i*s.rowBytes():][:s.rowBytes()]}
	}
	return rows
}

// merge returns a Sparse of s's form with one row for each index, made by combine from the rows that have it.
func (s *Sparse) merge(rows []row, combine func(out []byte, same []row)) (Sparse, error) {
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(a.index, b.index) })
	var runs [][]row
	for from, i := 0, 1; i <= len(rows); i++ {
		if i == len(rows) || rows[i].index != rows[from].index {
			runs, from = append(runs, rows[from:i]), i
		}
	}
	values, err := NewBuffer(s.Values.dtype, len(runs)*s.Width)
	if err != nil {
		return Sparse{}, err
	}
	merged := Sparse{Rows: make([]int64, len(runs)), Width: s.Width, Values: values}
	for i, same := range runs {
		merged.Rows[i] = same[0].index
		combine(values.Bytes()[i*s.rowBytes():][:s.rowBytes()], same)
	}
	return merged, nil
}
