package pg_test

import (
	"context"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

func TestBadCallsNameTheCauseAndLeaveTheGroupWhole(t *testing.T) {
	data := make([]float32, 4)
	cases := []struct {
		reason string
		ops    []pg.Op
	}{
		{"no operation", nil},
		{"the Op is empty", []pg.Op{{}}},
		{"has no type", []pg.Op{pg.AllReduceOp(pg.Buffer{}, pg.Sum)}},
		{"ReduceOp(0) is not defined", []pg.Op{pg.AllReduceOp(floats(1), 0)}},
		{"avg is not defined on int32", []pg.Op{pg.AllReduceOp(pg.Of([]int32{1}), pg.Avg)}},
		{"max is not defined on complex64", []pg.Op{pg.AllReduceOp(pg.Of([]complex64{1}), pg.Max)}},
		{"needs a factor", []pg.Op{pg.AllReduceOp(floats(1), pg.PreMulSum)}},
		{"an Op that sums", []pg.Op{pg.AllReduceOp(floats(1), pg.Max).PreMul(2)}},
		{"not finite", []pg.Op{pg.AllReduceOp(floats(1), pg.Sum).PreMul(math.NaN())}},
		{"no rank -1", []pg.Op{pg.BroadcastOp(floats(1), pg.AnySource)}},
		{"no rank 2", []pg.Op{pg.SendOp(floats(1), 2, 0)}},
		{"tag -3", []pg.Op{pg.RecvOp(floats(1), 0, -3)}},
		{"2 ranks of 2 make 4", []pg.Op{pg.AllGatherOp(floats(3), floats(2))}},
		{"differ in type", []pg.Op{pg.ReduceScatterOp(pg.Of([]float64{0}), floats(2), pg.Sum)}},
		{"own part", []pg.Op{pg.AllGatherOp(pg.Of(data), pg.Of(data[1:3]))}},
		{"overlap", []pg.Op{pg.AllToAllOp(pg.Of(data), pg.Of(data), nil, nil)}},
		{"give splits", []pg.Op{pg.AllToAllOp(floats(3), floats(3), nil, nil)}},
		{"add up to 2", []pg.Op{pg.AllToAllOp(floats(3), floats(3), []int{1, 2}, []int{1, 1})}},
		{"0 splits", []pg.Op{pg.AllToAllOp(floats(2), floats(2), nil, []int{1, 1})}},
		{"both collectives and sends", []pg.Op{pg.BarrierOp(), pg.SendOp(floats(1), 0, 0)}},
		{"overlap", []pg.Op{pg.SendOp(pg.Of(data), 0, 0), pg.SendOp(pg.Of(data[1:2]), 0, 0), pg.RecvOp(pg.Of(data[3:]), 1, 0)}},
		{"overlap", []pg.Op{pg.RecvOp(pg.Of(data[1:]), 0, 0), pg.RecvOp(pg.Of(data[:2]), 1, 0)}},
		{"Sparse is nil", []pg.Op{pg.SparseAllReduceOp(nil, pg.Sum)}},
		{"not 1 rows of width 2", []pg.Op{pg.SparseAllReduceOp(&pg.Sparse{Rows: []int64{0}, Width: 2, Values: floats(3)}, pg.Sum)}},
		{"row -1", []pg.Op{pg.SparseAllReduceOp(&pg.Sparse{Rows: []int64{-1}, Width: 1, Values: floats(1)}, pg.Sum)}},
	}
	onEachBackend(t, 2, func(ctx context.Context, t *testing.T, g *pg.Group) error {
		for _, c := range cases {
			for _, err := range []error{g.Do(ctx, c.ops...), g.Start(ctx, c.ops...).Wait()} {
				assert.ErrorIs(t, err, pg.ErrInvalid, c.reason)
				assert.ErrorContains(t, err, c.reason)
			}
		}
		assert.ErrorContains(t, g.Barrier(nil), "context is nil") //nolint:staticcheck // the mistake under test
		_, err := g.Alloc(ctx, pg.Float32, -1)
		assert.ErrorIs(t, err, pg.ErrInvalid)
		_, err = g.Subgroup(ctx, "", []int{0, 0})
		assert.ErrorContains(t, err, "distinct")

		total := []int{1}
		err = g.AllReduce(ctx, pg.Of(total), pg.Sum)
		assert.Equal(t, []int{2}, total)
		return err
	})
}

func TestGatherOfUnequalCountsShowsBothCalls(t *testing.T) {
	onEachBackend(t, 3, func(ctx context.Context, t *testing.T, g *pg.Group) error {
		n := []int{12, 1, 1}[g.Rank()]
		err := g.Gather(ctx, floats(3*n), floats(n), 0)
		assert.ErrorIs(t, err, pg.ErrMismatch)
		assert.ErrorContains(t, err, "rank 0 made gather float32[12] root 0 (call 1), but rank 1 and rank 2 made gather float32[1] root 0")
		return nil
	})
}

func TestRanksThatDisagreeOutsideTheOperation(t *testing.T) {
	for reason, call := range map[string]func(context.Context, *pg.Group) error{
		`"bucket 1"`: func(ctx context.Context, g *pg.Group) error {
			turn := g.Reserve([]string{"bucket 0", "bucket 1"}[g.Rank()])
			defer turn.Release()
			return turn.Group().AllReduce(ctx, floats(4), pg.Sum)
		},
		"alloc float32[11]": func(ctx context.Context, g *pg.Group) error {
			_, err := g.Alloc(ctx, pg.Float32, 10+g.Rank())
			return err
		},
		"sparse float32[2]": func(ctx context.Context, g *pg.Group) error {
			return g.SparseAllReduce(ctx, &pg.Sparse{Width: 1 + g.Rank(), Values: floats(0)}, pg.Sum)
		},
		"other later operations": func(ctx context.Context, g *pg.Group) error {
			return g.Do(ctx, pg.BarrierOp(), pg.AllReduceOp(floats(1+g.Rank()), pg.Sum))
		},
	} {
		for _, err := range pgtest.Errors(t.Context(), pg.Config{Size: 2}, call) {
			require.ErrorIs(t, err, pg.ErrMismatch)
			assert.ErrorContains(t, err, reason)
		}
	}
}

func TestOneBufferMayBeSentToSeveralRanks(t *testing.T) {
	data := make([]float32, 4)
	first, second := pg.Of(data[:2]), pg.Of(data[2:])
	assert.NoError(t, newFake(t, 0, 3).Do(t.Context(), pg.SendOp(first, 1, 0), pg.SendOp(first, 2, 0), pg.RecvOp(second, 1, 0)))
}

func TestRefusedCallIsBlamedEvenOnRankZero(t *testing.T) {
	for _, err := range pgtest.Errors(t.Context(), pg.Config{Size: 2}, func(ctx context.Context, g *pg.Group) error {
		if g.Rank() == 0 {
			assert.ErrorIs(t, g.Broadcast(ctx, floats(1), 2), pg.ErrInvalid)
		}
		return g.Barrier(ctx)
	}) {
		assertBlames(t, err, pg.ErrMismatch, 0)
	}
}

func TestSparseEdges(t *testing.T) {
	g := newFake(t, 0, 1)
	assert.NoError(t, g.SparseAllReduce(t.Context(), &pg.Sparse{Width: math.MaxInt / 2, Values: floats(0)}, pg.Sum))

	one := pg.ToF16(1) // added to 2048 on its own, it would be rounded away
	s := pg.Sparse{Rows: []int64{7, 7, 7}, Width: 1, Values: pg.Of([]pg.F16{pg.ToF16(2048), one, one})}
	require.NoError(t, g.SparseAllReduce(t.Context(), &s, pg.Sum))
	values, err := pg.View[pg.F16](s.Values)
	require.NoError(t, err)
	assert.Equal(t, []pg.F16{pg.ToF16(2050)}, values)
}
