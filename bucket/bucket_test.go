package bucket_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

type referenceCase struct {
	Name    string
	Numels  []int
	DTypes  []string
	Caps    []int  `json:"size_limits"`
	Sparse  []bool `json:"expect_sparse"`
	Order   []int  `json:"tensor_indices"`
	Buckets [][]int
	Tail    int `json:"unordered_tail"`
	Error   bool
}

// params undoes PyTorch's convention, in which sizes and types are listed by position in the order.
// Its two lists can differ in length and ours cannot, so a parameter without a flag is left without a description.
func (c referenceCase) params() []bucket.Param {
	params := make([]bucket.Param, len(c.Numels))
	for at, n := range c.Numels {
		i := at
		if len(c.Order) > 0 {
			i = c.Order[at]
		}
		if len(c.Sparse) == 0 || i < len(c.Sparse) {
			dtype := map[string]pg.DType{"float32": pg.Float32, "float64": pg.Float64}[c.DTypes[at]]
			params[i] = bucket.Param{Shape: []int{n}, DType: dtype, Sparse: len(c.Sparse) > 0 && c.Sparse[i]}
		}
	}
	return params
}

func TestAssignMatchesPyTorch(t *testing.T) {
	text, err := os.ReadFile("testdata/bucket_assignment.json")
	require.NoError(t, err)
	var reference struct{ Cases []referenceCase }
	require.NoError(t, json.Unmarshal(text, &reference))
	require.Len(t, reference.Cases, 150)

	for _, c := range reference.Cases {
		got, err := bucket.Assign(c.params(), c.Caps...)
		if len(c.Order) > 0 {
			got, err = bucket.AssignInOrder(c.params(), c.Order, c.Caps...)
		}
		if c.Error {
			assert.ErrorIs(t, err, pg.ErrInvalid, c.Name)
			continue
		}
		require.NoError(t, err, c.Name)
		require.Len(t, got, len(c.Buckets), c.Name)
		ordered := len(got) - c.Tail
		assert.Equal(t, c.Buckets[:ordered], got[:ordered], c.Name)
		assert.ElementsMatch(t, c.Buckets[ordered:], got[ordered:], c.Name)
	}
}

func vector(name string, t pg.DType, n int) bucket.Param {
	return bucket.Param{Name: name, Shape: []int{n}, DType: t}
}

func TestUnfilledBucketsComeAsTheyBecomeComplete(t *testing.T) {
	params := []bucket.Param{vector("a", pg.Float32, 1), vector("b", pg.Float64, 1), vector("c", pg.Float32, 1)}
	got, err := bucket.AssignInOrder(params, []int{0, 1, 2})
	require.NoError(t, err)
	assert.Equal(t, [][]int{{1}, {0, 2}}, got)
}

func TestBadInputIsNamed(t *testing.T) {
	two := []bucket.Param{vector("a", pg.Float32, 1), vector("b", pg.Float64, 1)}
	huge := []bucket.Param{{Name: "huge", Shape: []int{math.MaxInt, math.MaxInt}, DType: pg.Float32}}
	g, err := pg.NewFake(0, 1)
	require.NoError(t, err)
	defer g.Close()
	failure := func(_ any, err error) error { return err }

	for want, err := range map[string]error{
		`"a") has a negative dimension`: failure(bucket.Assign([]bucket.Param{vector("a", pg.Float32, -1)})),
		`"huge") of shape`:              failure(bucket.Assign(huge)),
		"cap -1 is negative":            failure(bucket.Assign(two, 4, -1)),
		`"a") twice`:                    failure(bucket.AssignInOrder(two, []int{0, 0})),
		`leaves out parameter 1 ("b")`:  failure(bucket.AssignInOrder(two, []int{0})),
		"names parameter 2":             failure(bucket.AssignInOrder(two, []int{0, 2})),
		"cannot share bucket 0":         failure(bucket.Alloc(t.Context(), g, two, [][]int{{0, 1}})),
		"bucket 1 is empty":             failure(bucket.Alloc(t.Context(), g, two, [][]int{{0}, {}, {1}})),
		"group is nil":                  failure(bucket.Alloc(t.Context(), nil, two, [][]int{{0}, {1}})),
	} {
		assert.ErrorIs(t, err, pg.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestViewsTileTheirBuckets(t *testing.T) {
	params := []bucket.Param{
		vector("a", pg.Float32, 3), vector("b", pg.Float64, 5), vector("empty", pg.Float32, 0),
		{Name: "scalar", DType: pg.Float32}, {Name: "table", Shape: []int{4, 2}, DType: pg.Float32, Sparse: true},
		vector("c", pg.Float32, 7),
	}
	buckets := [][]int{{3, 2, 0}, {1}, {4}, {5}}
	pgtest.Run(t, 2, func(ctx context.Context, g *pg.Group) error {
		s, err := bucket.Alloc(ctx, g, params, buckets)
		if err != nil {
			return err
		}
		for i, view := range s.Views {
			assert.Equal(t, make([]byte, params[i].Len()*params[i].DType.Size()), view.Bytes())
			for k := range view.Bytes() {
				view.Bytes()[k] = byte(i + 1)
			}
		}
		for b, members := range buckets {
			var want []byte
			for _, i := range members {
				for range s.Views[i].Size() {
					want = append(want, byte(i+1))
				}
			}
			assert.Equal(t, want, s.Buckets[b].Bytes())
		}
		assert.Zero(t, (s.Buckets[3].Address()-s.Buckets[0].Address())%64)
		assert.NoError(t, s.Free())
		return s.Free()
	})
}

func ExampleAssign() {
	params := []bucket.Param{
		{Name: "w1", Shape: []int{784, 256}, DType: pg.Float32},
		{Name: "b1", Shape: []int{256}, DType: pg.Float32},
		{Name: "w2", Shape: []int{256, 10}, DType: pg.Float32},
	}
	fmt.Println(bucket.Assign(params, 512<<10))
	// Output: [[0] [1 2]] <nil>
}
