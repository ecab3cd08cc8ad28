package pg_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
)

func TestBufferBorrows(t *testing.T) {
	data := []int{1, 2, 3, 4}
	part, err := pg.Of(data).Slice(1, 3)
	require.NoError(t, err)
	view, err := pg.View[int](part)
	require.NoError(t, err)
	view[1] = 9
	assert.Equal(t, []int{1, 2, 9, 4}, data)
	assert.NoError(t, part.Free())
}

func TestBufferRefusals(t *testing.T) {
	device, err := pg.DeviceBuffer(pg.Float32, 0x1000, 4, nil)
	require.NoError(t, err)
	tail, err := device.Slice(3, 4)
	require.NoError(t, err)
	assert.Equal(t, uintptr(0x100c), tail.Address())
	assert.Nil(t, tail.Bytes())

	errOf := func(_ pg.Buffer, err error) error { return err }
	_, viewDevice := pg.View[float32](device)
	_, viewAsOther := pg.View[float64](floats(2))
	for reason, err := range map[string]error{
		"device memory":       viewDevice,
		"viewed as float64":   viewAsOther,
		"[1:3] is outside":    errOf(floats(2).Slice(1, 3)),
		"not -1":              errOf(pg.NewBuffer(pg.Float32, -1)),
		"holds 0 to":          errOf(pg.NewBuffer(pg.Float64, math.MaxInt)),
		"not an element type": errOf(pg.NewBuffer(99, 1)),
		"aligned":             errOf(pg.HostBuffer(pg.Float32, floats(2).Bytes()[1:5], nil)),
		"null":                errOf(pg.DeviceBuffer(pg.Float32, 0, 1, nil)),
	} {
		assert.ErrorIs(t, err, pg.ErrInvalid, reason)
		assert.ErrorContains(t, err, reason)
	}
}

func TestFreeRunsOnceAndNeverUnderACall(t *testing.T) {
	g, frees := newFake(t, 0, 2), 0
	b, err := pg.HostBuffer(pg.Float32, floats(4).Bytes(), func() error { frees++; return nil })
	require.NoError(t, err)
	turn := g.Reserve("held")
	work := g.Start(t.Context(), pg.AllReduceOp(b, pg.Sum))
	assert.ErrorContains(t, b.Free(), "in use")
	turn.Release()
	require.NoError(t, work.Wait())

	assert.NoError(t, b.Free())
	assert.NoError(t, b.Free())
	assert.Equal(t, 1, frees)
	assert.ErrorContains(t, g.AllReduce(t.Context(), b, pg.Sum), "freed")
	_, err = pg.View[float32](b)
	assert.ErrorContains(t, err, "freed")
}
