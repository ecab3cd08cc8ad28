// Package loan is how package checkpoint reaches into a ddp.Model, without making that part of the public API.
package loan

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// A Lender is embedded in ddp.Model. Its method is unexported, so it adds nothing to that type's API.
type Lender func() (Model, error)

func (l Lender) lender() Lender { return l }

// From borrows a ddp.Model, which must not be nil.
func From(m interface{ lender() Lender }) (Model, error) {
	if lend := m.lender(); lend != nil {
		return lend()
	}
	return Model{}, fmt.Errorf("%w: it was not made by ddp.New", pg.ErrInvalid)
}

// An Array is one named part of a model's state. Writing to its data changes the model.
type Array struct {
	Name  string
	Shape []int
	Data  pg.Buffer
}

// A Model is valid until its lender's next pass.
type Model struct {
	Group   *pg.Group
	Reducer *reducer.Reducer
	Steps   []int64 // one element
	// Arrays returns the parameters, and the state of the solver if the model was given one.
	Arrays func() (weights, solver []Array, err error)
	// Norms returns the BatchNorm layers that the model runs, as NormsOf orders them.
	Norms func() []*gorgonia.BatchNormOp
	// Restored must follow a write to the BatchNorm layers' statistics.
	Restored func()
	// CheckSolver warns if the model was given no solver, whose state would then be lost.
	CheckSolver func()

	Accumulating bool // it holds gradients that no step has used yet
	OthersJoined bool // some ranks were in Join during the last step, and still are
}

// NormsOf returns the BatchNorm layers among nodes in the order of their creation, which, unlike the order in which
// they run, is the same in a graph for training and in one for inference.
func NormsOf(nodes gorgonia.Nodes) (ops []*gorgonia.BatchNormOp) {
	byAge := func(a, b *gorgonia.Node) int { return cmp.Compare(a.ID(), b.ID()) }
	for _, node := range slices.SortedFunc(slices.Values(nodes), byAge) {
		if op, ok := node.Op().(*gorgonia.BatchNormOp); ok && !slices.Contains(ops, op) {
			ops = append(ops, op)
		}
	}
	return ops
}
