package ddp_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

func TestBufferSharesATensorsMemory(t *testing.T) {
	pgtest.Run(t, 3, func(ctx context.Context, g *pg.Group) (err error) {
		counts := tensor.New(tensor.WithShape(3, 2), tensor.WithBacking([]int{1, 2, 3, 4, 5, 6}))
		rows, _ := counts.Slice(G.S(1, 3))
		scalar := G.NewF32(0.5)
		for _, v := range []G.Value{rows, scalar} {
			b, refused := ddp.Buffer(v)
			err = errors.Join(err, refused, g.AllReduce(ctx, b, pg.Sum))
		}
		assert.Equal(t, []int{1, 2, 9, 12, 15, 18}, counts.Data())
		assert.Equal(t, float32(1.5), scalar.Data())
		return err
	})
}

func TestBufferTypes(t *testing.T) {
	for dtype, want := range map[tensor.Dtype]pg.DType{
		tensor.Float32: pg.Float32, tensor.Float64: pg.Float64, tensor.Bool: pg.Bool,
		tensor.Int8: pg.Int8, tensor.Int16: pg.Int16, tensor.Int32: pg.Int32, tensor.Int64: pg.Int64,
		tensor.Uint8: pg.Uint8, tensor.Uint16: pg.Uint16, tensor.Uint32: pg.Uint32, tensor.Uint64: pg.Uint64,
		tensor.Complex64: pg.Complex64, tensor.Complex128: pg.Complex128,
	} {
		b, err := ddp.Buffer(tensor.New(tensor.Of(dtype), tensor.WithShape(2, 4)))
		require.NoError(t, err)
		assert.Equal(t, want, b.DType())
		assert.Equal(t, 8, b.Len())
	}
}

func TestBufferRefusesWhatItCannotBorrow(t *testing.T) {
	matrix := func() *tensor.Dense { return tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(3, 4)) }
	columns, err := matrix().Slice(nil, G.S(1, 3))
	require.NoError(t, err)
	transposed := matrix()
	require.NoError(t, transposed.T())
	for name, v := range map[string]G.Value{
		"nil": nil, "nil tensor": (*tensor.Dense)(nil), "nil scalar": (*G.F64)(nil), "empty": new(tensor.Dense),
		"columns": columns, "transposed": transposed,
		"column-major": tensor.New(tensor.WithShape(2, 2), tensor.AsFortran([]float64{1, 2, 3, 4})),
		"strings":      tensor.New(tensor.WithBacking([]string{"a", "b"})),
	} {
		_, err := ddp.Buffer(v)
		require.ErrorIs(t, err, pg.ErrInvalid, name)
	}
}
