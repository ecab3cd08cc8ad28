package solver_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/pg"
)

func vector(data ...float64) G.Value { return newValue(tensor.Float64, []int{len(data)}, data) }

// halving takes steps that are exact: with a gradient of 1, they are 1, 1.5, 1.75 and so on.
func halving() *solver.SGD { return solver.NewSGD(solver.SGDConfig{LearnRate: 1, Momentum: 0.5}) }

func step(s G.Solver, nodes ...*G.Node) error { return s.Step(G.NodesToValueGrads(nodes)) }

// pair is a parameter that is not a node.
type pair struct{ value, grad G.Value }

func (p pair) Value() G.Value         { return p.value }
func (p pair) Grad() (G.Value, error) { return p.grad, nil }

// train fits a matrix and a scalar, on one graph or on a new one for each step, and returns them.
func train(t *testing.T, s G.Solver, dtype tensor.Dtype, machine string) []float64 {
	weights, bias := newValue(dtype, []int{3, 2}, []float64{.1, -.2, .3, .4, -.5, .6}), newValue(dtype, nil, []float64{.5})
	var vm G.VM
	var params G.Nodes
	for i := range 5 {
		if i == 0 || machine != "tape" {
			g := G.NewGraph()
			params = G.Nodes{G.NodeFromAny(g, weights, G.WithName("w")), G.NodeFromAny(g, bias, G.WithName("b"))}
			x := G.NodeFromAny(g, newValue(dtype, []int{2, 3}, []float64{1, 2, 3, -1, 0, 1}), G.WithName("x"))
			cost := G.Must(G.Sum(G.Must(G.Tanh(G.Must(G.Add(G.Must(G.Mul(x, params[0])), params[1]))))))
			if machine == "lisp" {
				vm = G.NewLispMachine(g)
			} else {
				_, err := G.Grad(cost, params...)
				require.NoError(t, err)
				vm = G.NewTapeMachine(g, G.BindDualValues(params...))
			}
		}
		require.NoError(t, vm.RunAll())
		require.NoError(t, step(s, params...))
		vm.Reset()
	}
	return append(elements(weights), elements(bias)...)
}

func TestTrainsLikeGorgoniasAdamOnEveryMachine(t *testing.T) {
	for dtype, tolerance := range map[tensor.Dtype]float64{tensor.Float32: 1e-5, tensor.Float64: 1e-14} {
		want := train(t, G.NewAdamSolver(G.WithLearnRate(0.05)), dtype, "tape")
		for _, machine := range []string{"tape", "new tape", "lisp"} {
			got := train(t, solver.NewAdam(solver.AdamConfig{LearnRate: 0.05}), dtype, machine)
			assert.InDeltaSlice(t, want, got, tolerance, "%v on %s", dtype, machine)
		}
	}
}

func TestStateFollowsTheTensorWhateverItsName(t *testing.T) {
	s, w := halving(), vector(0, 0)
	require.NoError(t, step(s, newNode("first", w, vector(1, 1))))
	require.NoError(t, step(s, newNode("second", w, vector(1, 1))))
	require.NoError(t, s.Step([]G.ValueGrad{pair{w, vector(1, 1)}}))
	assert.Equal(t, []float64{-4.25, -4.25}, elements(w))
}

func TestStateFollowsTheNodeToAnotherTensor(t *testing.T) {
	s, n := halving(), newNode("w", vector(0, 0), vector(1, 1))
	require.NoError(t, step(s, n))
	require.NoError(t, G.Let(n, vector(10, 20)))
	require.NoError(t, step(s, n))
	assert.Equal(t, []float64{9.5, 19.5}, elements(n.Value()))
}

func TestCopyOfAParameterIsRefused(t *testing.T) {
	s := halving()
	require.NoError(t, step(s, newNode("w", vector(0, 0), vector(1, 1))))
	assert.ErrorContains(t, step(s, newNode("w", vector(-1, -1), vector(1, 1))), `"w" has the name and shape of an earlier`)
}

func TestNamesakesSeenTogetherStayApart(t *testing.T) {
	s := halving()
	var nodes G.Nodes
	for _, name := range []string{"w", "w", "", "w#1"} {
		nodes = append(nodes, newNode(name, vector(0, 0), vector(1, 1)))
	}
	arrays, err := s.State(nodes)
	require.NoError(t, err)
	var names []string
	for i := 1; i < len(arrays); i += 2 {
		names = append(names, arrays[i].Name)
	}
	assert.Equal(t, []string{"w#0.step", "w#1#1.step", "#2.step", "w#1#3.step"}, names)
	for _, n := range nodes {
		require.NoError(t, step(s, n))
		assert.Equal(t, []float64{-1, -1}, elements(n.Value()))
	}
}

func TestSharedGradientReachesBothParameters(t *testing.T) {
	a, b, grad := vector(0, 0), vector(1, 1), vector(1, 2)
	require.NoError(t, halving().Step([]G.ValueGrad{pair{a, grad}, pair{b, grad}}))
	assert.Equal(t, []float64{-1, -2, 0, -1, 0, 0}, slices.Concat(elements(a), elements(b), elements(grad)))
}

func TestUnusualTensors(t *testing.T) {
	whole := vector(1, 2, 3, 4).(*tensor.Dense)
	middle, err := whole.Slice(G.S(1, 3))
	require.NoError(t, err)
	rankZero, narrow := tensor.New(tensor.FromScalar(5.0)), G.NewF32(1)
	require.NoError(t, halving().Step([]G.ValueGrad{
		pair{middle, vector(1, 1)}, pair{rankZero, G.NewF64(2)}, pair{narrow, G.NewF32(0.5)},
	}))
	assert.Equal(t, []float64{1, 1, 2, 4, 3, 0.5}, slices.Concat(elements(whole), elements(rankZero), elements(narrow)))
}

func TestBadParameterIsNamedAndNothingChanges(t *testing.T) {
	matrix := func(rows, columns int, options ...tensor.ConsOpt) *tensor.Dense {
		return tensor.New(append([]tensor.ConsOpt{tensor.Of(tensor.Float64), tensor.WithShape(rows, columns)}, options...)...)
	}
	transposed := matrix(2, 2)
	require.NoError(t, transposed.T())
	column, err := matrix(2, 2).Slice(nil, G.S(0))
	require.NoError(t, err)
	good := newNode("good", vector(1, 2), vector(3, 4))
	for _, c := range []struct {
		bad  G.ValueGrad
		want string
	}{
		{nil, "parameter 1 is nil"},
		{(*G.Node)(nil), "parameter 1 is nil"},
		{good, `same tensor as parameter "good"`},
		{G.NewVector(G.NewGraph(), G.Float64, G.WithShape(2), G.WithName("w")), `"w": its value is missing`},
		{G.NewVector(G.NewGraph(), G.Float64, G.WithShape(2)), "parameter 1 (unnamed): its value is missing"},
		{newNode("w", vector(1, 2), nil), `"w" has no gradient`},
		{pair{vector(1, 2), nil}, "gradient is missing"},
		{pair{vector(1, 2), vector(1, 2, 3)}, "its gradient is float64 (3)"},
		{pair{G.NewF64(1), G.NewF32(1)}, "its gradient is float32"},
		{pair{matrix(2, 3), matrix(3, 2)}, "its gradient is float64 (3, 2)"},
		{pair{matrix(2, 3), matrix(2, 3, tensor.AsFortran(nil))}, "column-major"},
		{pair{transposed, matrix(2, 2)}, "Materialize"},
		{pair{column, vector(1, 2)}, "Materialize"},
		{pair{tensor.New(tensor.WithBacking([]int{1, 2})), vector(1, 2)}, "has type int"},
		{pair{G.NewI(1), G.NewI(1)}, "not a dense tensor"},
	} {
		assert.ErrorContains(t, halving().Step([]G.ValueGrad{good, c.bad}), c.want)
	}
	grad, err := good.Grad()
	require.NoError(t, err)
	assert.Equal(t, []float64{1, 2, 3, 4}, append(elements(good.Value()), elements(grad)...))
}

func TestBadConfigurationIsNamed(t *testing.T) {
	for want, s := range map[string]G.Solver{
		"LearnRate is -1":    solver.NewSGD(solver.SGDConfig{LearnRate: -1}),
		"LearnRate is +Inf":  solver.NewAdam(solver.AdamConfig{LearnRate: math.Inf(1)}),
		"Momentum is NaN":    solver.NewSGD(solver.SGDConfig{Momentum: math.NaN()}),
		"Nesterov":           solver.NewSGD(solver.SGDConfig{Nesterov: true}),
		"WeightDecay is -1":  solver.NewSGD(solver.SGDConfig{WeightDecay: -1}),
		"WeightDecay is -2":  solver.NewAdamW(solver.AdamConfig{WeightDecay: -2}),
		"MaxGradNorm is NaN": solver.NewAdam(solver.AdamConfig{MaxGradNorm: math.NaN()}),
		"Betas":              solver.NewAdam(solver.AdamConfig{Betas: [2]float64{0.9, 1}}),
		"Epsilon is -1":      solver.NewAdam(solver.AdamConfig{Epsilon: -1}),
		"Epsilon is 1e-50":   solver.NewAdam(solver.AdamConfig{Epsilon: 1e-50}),
		"NewAdam":            new(solver.Adam),
		"NewSGD":             new(solver.SGD),
	} {
		err := step(s, newNode("w", vector(1, 2), vector(3, 4)))
		assert.ErrorContains(t, err, want)
		assert.ErrorIs(t, err, pg.ErrInvalid)
	}
}

func TestClippingSkipsAStepThatIsNotFinite(t *testing.T) {
	s := solver.NewAdam(solver.AdamConfig{LearnRate: 0.5, MaxGradNorm: 1})
	a, b := newNode("a", vector(1, 2), vector(3, 4)), newNode("b", vector(1, 2), vector(0, math.Inf(1)))
	err := step(s, a, b)
	require.ErrorIs(t, err, solver.ErrNotFinite)
	assert.ErrorContains(t, err, `"b"`)

	// Adam's very first step is the learning rate, and a zero gradient moves nothing.
	G.WithGrad(vector(3, -4))(a)
	require.NoError(t, step(s, a, b))
	assert.InDeltaSlice(t, []float64{0.5, 2.5, 1, 2}, append(elements(a.Value()), elements(b.Value())...), 1e-7)
}

func TestDamagedStepCountIsRefused(t *testing.T) {
	s, n := solver.NewAdam(solver.AdamConfig{}), newNode("w", vector(1, 2), vector(3, 4))
	arrays, err := s.State(G.Nodes{n})
	require.NoError(t, err)
	steps, err := pg.View[int64](arrays[1].Data)
	require.NoError(t, err)
	steps[0] = -1
	assert.ErrorContains(t, step(s, n), "step count -1")
}

// BenchmarkStep updates as many float32 weights as a 784-1024-1024-10 perceptron has.
func BenchmarkStep(b *testing.B) {
	const n = 784*1024 + 1024*1024 + 1024*10
	for _, c := range []struct {
		name string
		G.Solver
	}{
		{"adam/lockstep", solver.NewAdam(solver.AdamConfig{})},
		{"adam/gorgonia", G.NewAdamSolver()},
		{"clipped-adamw/lockstep", solver.NewAdamW(solver.AdamConfig{WeightDecay: 0.01, MaxGradNorm: 1})},
		{"momentum/lockstep", solver.NewSGD(solver.SGDConfig{Momentum: 0.9})},
		{"momentum/gorgonia", G.NewMomentum()},
	} {
		b.Run(c.name, func(b *testing.B) {
			fresh, grad := slices.Repeat([]float32{0.01}, n), make([]float32, n)
			w := newNode("w", tensor.New(tensor.WithBacking(slices.Clone(fresh))), tensor.New(tensor.WithBacking(grad)))
			for b.Loop() {
				b.StopTimer()
				copy(grad, fresh)
				b.StartTimer()
				require.NoError(b, step(c, w))
			}
		})
	}
}
