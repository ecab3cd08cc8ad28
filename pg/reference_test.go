package pg_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/store"
)

// reference is what PyTorch's Gloo backend did on three ranks.
type reference struct {
	Collectives []referenceCase
	Sparse      []struct {
		Name            string
		Inputs, Outputs []struct {
			Rows   []int64
			Values []float32
		}
	} `json:"sparse_allreduce"`
}

type referenceCase struct {
	Op, Name, DType, Error string
	Reduce                 string `json:"reduce_op"`
	Root, Tag              int
	Factor                 float64
	Inputs, Outputs        [][]json.RawMessage
	Sizes                  []int   `json:"tensor_sizes"`
	InSplits               [][]int `json:"input_splits"`
	OutSplits              [][]int `json:"output_splits"`
	OrderDependent         bool    `json:"order_dependent"`
}

var referenceReductions = map[string]pg.ReduceOp{
	"SUM": pg.Sum, "AVG": pg.Avg, "PRODUCT": pg.Product, "MIN": pg.Min, "MAX": pg.Max, "BAND": pg.BitAnd, "BOR": pg.BitOr, "BXOR": pg.BitXor,
}

func stores(t *testing.T) map[string]store.Store {
	file, err := store.OpenFile(t.Context(), filepath.Join(t.TempDir(), "store"))
	require.NoError(t, err)
	server, err := store.Listen("127.0.0.1:0", store.TCPConfig{})
	require.NoError(t, err)
	client, err := store.Dial(t.Context(), server.Addr().String(), store.TCPConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(file.Close(), client.Close(), server.Close())) })
	return map[string]store.Store{"memory": store.NewMemory(), "file": file, "tcp": client}
}

func TestReferenceOnEachBackendAndStore(t *testing.T) {
	text, err := os.ReadFile("testdata/collectives.json")
	require.NoError(t, err)
	var ref reference
	require.NoError(t, json.Unmarshal(text, &ref))
	require.Len(t, ref.Collectives, 104)
	for name, s := range stores(t) {
		for _, backend := range backends() {
			t.Run(backend.Name()+"/"+name, func(t *testing.T) {
				c := pg.Config{Size: 3, Backend: backend, Store: store.WithPrefix(s, backend.Name())}
				errs := pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
					ref.check(ctx, t, g)
					return g.Err()
				})
				require.NoError(t, errors.Join(errs...))
			})
		}
	}
}

func (ref reference) check(ctx context.Context, t *testing.T, g *pg.Group) {
	checks := map[string]func(context.Context, *testing.T, *pg.Group, referenceCase){
		"float32": checkCase[float32], "float64": checkCase[float64], "int8": checkCase[int8], "int32": checkCase[int32],
		"int64": checkCase[int64], "uint8": checkCase[uint8], "bool": checkCase[bool],
	}
	for _, c := range ref.Collectives {
		checks[c.DType](ctx, t, g, c)
	}
	for _, c := range ref.Sparse {
		in, want := c.Inputs[g.Rank()], c.Outputs[g.Rank()]
		s := pg.Sparse{Rows: in.Rows, Width: 2, Values: pg.Of(in.Values)}
		assert.NoError(t, g.SparseAllReduce(ctx, &s, pg.Sum), c.Name)
		values, err := pg.View[float32](s.Values)
		assert.NoError(t, err)
		assert.Equal(t, fmt.Sprint(want.Rows, want.Values), fmt.Sprint(s.Rows, values), c.Name)
	}
}

func parse[T pg.Element](t *testing.T, raw []json.RawMessage) []T {
	values := make([]T, len(raw))
	for i, text := range raw {
		_, err := fmt.Sscan(strings.Trim(string(text), `"`), &values[i])
		assert.NoError(t, err)
	}
	return values
}

func checkCase[T pg.Element](ctx context.Context, t *testing.T, g *pg.Group, c referenceCase) {
	name := fmt.Sprint(c.Op, " ", c.Name, " ", c.DType, " ", c.Reduce)
	in := parse[T](t, c.Inputs[g.Rank()])
	if c.Error != "" && c.Reduce != "PREMUL_SUM" {
		assert.ErrorIs(t, g.AllReduce(ctx, pg.Of(in), referenceReductions[c.Reduce]), pg.ErrInvalid, name)
		return
	}
	var want []T
	switch {
	case c.Reduce == "PREMUL_SUM": // Gloo lacks it
		want = c.premultiplied(t).([]T)
	case c.OrderDependent: // Gloo keeps only some of the NaNs, and every element has one here
		want = parse[T](t, slices.Repeat([]json.RawMessage{[]byte("NaN")}, len(in)))
	default:
		want = parse[T](t, c.Outputs[g.Rank()])
	}
	got, err := runCase(ctx, g, c, in, make([]T, len(want)))
	if assert.NoError(t, err, name) && (c.Outputs == nil || c.Outputs[g.Rank()] != nil) {
		assert.Equal(t, fmt.Sprint(want), fmt.Sprint(got), name) // as text, NaN equals NaN
	}
}

func (c referenceCase) premultiplied(t *testing.T) any {
	sums := make([]float32, len(c.Inputs[0]))
	for _, input := range c.Inputs {
		for i, x := range parse[float32](t, input) {
			sums[i] += x * float32(c.Factor)
		}
	}
	return sums
}

func runCase[T pg.Element](ctx context.Context, g *pg.Group, c referenceCase, in, out []T) ([]T, error) {
	reduce, rank, size := referenceReductions[c.Reduce], g.Rank(), g.Size()
	switch strings.TrimSuffix(c.Op, "_base") {
	case "allreduce":
		if c.Reduce == "PREMUL_SUM" {
			return in, g.Do(ctx, pg.AllReduceOp(pg.Of(in), pg.Sum).PreMul(c.Factor))
		}
		return in, g.AllReduce(ctx, pg.Of(in), reduce)
	case "reduce":
		return in, g.Reduce(ctx, pg.Of(in), reduce, c.Root)
	case "broadcast":
		return in, g.Broadcast(ctx, pg.Of(in), c.Root)
	case "reduce_scatter":
		return out, g.ReduceScatter(ctx, pg.Of(out), pg.Of(in), reduce)
	case "gather":
		return out, g.Gather(ctx, pg.Of(out), pg.Of(in), c.Root)
	case "scatter":
		return out, g.Scatter(ctx, pg.Of(out), pg.Of(in), c.Root)
	case "allgather":
		return out, g.AllGather(ctx, pg.Of(out), pg.Of(in))
	case "alltoall":
		if c.InSplits == nil {
			return out, g.AllToAll(ctx, pg.Of(out), pg.Of(in), nil, nil)
		}
		return out, g.AllToAll(ctx, pg.Of(out), pg.Of(in), c.OutSplits[rank], c.InSplits[rank])
	case "send_recv":
		_, err := g.SendRecv(ctx, pg.Of(in), (rank+1)%size, pg.Of(out), (rank+size-1)%size, c.Tag)
		return out, err
	case "allreduce_coalesced", "allgather_coalesced":
		return runCoalesced(ctx, g, c, in)
	}
	return nil, errors.New("unknown operation " + strconv.Quote(c.Op))
}

func runCoalesced[T pg.Element](ctx context.Context, g *pg.Group, c referenceCase, in []T) (out []T, _ error) {
	var (
		reductions, gathers []pg.Op
		gathered            [][]T
	)
	rest := in
	for i, n := range c.Sizes {
		gathered = append(gathered, make([]T, n*g.Size()))
		reductions = append(reductions, pg.AllReduceOp(pg.Of(rest[:n]), referenceReductions[c.Reduce]))
		gathers, rest = append(gathers, pg.AllGatherOp(pg.Of(gathered[i]), pg.Of(rest[:n]))), rest[n:]
	}
	if c.Op == "allreduce_coalesced" {
		return in, g.Do(ctx, reductions...)
	}
	err := g.Do(ctx, gathers...)
	for rank := range g.Size() {
		for i, n := range c.Sizes {
			out = append(out, gathered[i][rank*n:][:n]...)
		}
	}
	return out, err
}
