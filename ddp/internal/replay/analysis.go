package replay

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// A vertex is a node with what the analysis has learnt about it.
type vertex struct {
	node      *G.Node
	kind      inspect.Kind
	operands  []*vertex
	consumers []*vertex
	params    []int // the parameters whose gradient this is

	feedsLoss bool // the loss is computed from it
	gradient  bool // it is computed from the gradient of the loss
	backward  bool // a gradient, or made by G.Grad on the way to one
	live      bool // somebody can read it, or something computed from it
}

// analyse returns the graph's nodes in the order of their creation, which is the order in
// which gorgonia's tape runs them, and the same in every process.
func analyse(params G.Nodes) ([]*vertex, error) {
	order, byNode := collect(params[0].Graph())
	for i, p := range params {
		v := byNode[p.Deriv()]
		if v == nil {
			return nil, fmt.Errorf("the gradient of %s is not in its graph", p.Name())
		}
		v.params = append(v.params, i)
	}
	if err := checkOneLoss(order); err != nil {
		return nil, err
	}
	last := classify(order)
	if err := checkUses(order, last, params); err != nil {
		return nil, err
	}
	for _, v := range slices.Backward(order) {
		wanted := !v.backward && !v.node.IsVar() || v.node.ID() > last && v.backward || v.inputGradient()
		v.live = wanted || slices.ContainsFunc(v.consumers, func(c *vertex) bool { return c.live })
	}
	return order, nil
}

func collect(g *G.ExprGraph) ([]*vertex, map[*G.Node]*vertex) {
	var order []*vertex
	byNode := make(map[*G.Node]*vertex)
	var visit func(n *G.Node) *vertex
	visit = func(n *G.Node) *vertex {
		if v, seen := byNode[n]; seen {
			return v
		}
		v := &vertex{node: n, kind: inspect.KindOf(n)}
		for _, operand := range inspect.Operands(n) {
			o := visit(operand)
			v.operands = append(v.operands, o)
			o.consumers = append(o.consumers, v)
		}
		byNode[n] = v
		order = append(order, v)
		return v
	}
	byID := func(a, b *G.Node) int { return cmp.Compare(a.ID(), b.ID()) }
	for _, n := range slices.SortedFunc(slices.Values(g.AllNodes()), byID) {
		visit(n)
	}
	return order, byNode
}

// inputGradient reports whether v is a gradient that G.Grad was asked for.
func (v *vertex) inputGradient() bool {
	return slices.ContainsFunc(v.node.DerivOf(), (*G.Node).IsVar)
}

var errTwoLosses = errors.New("G.Grad was called more than once on this graph, and a later call reuses the gradients " +
	"of an earlier one; build one graph for each loss, over the same weight tensors, and wrap each")

// checkOneLoss looks for the traces of a second G.Grad. Each call seeds its loss with
// the constant 1, and one call leaves one loss, which is the first to have that seed.
func checkOneLoss(order []*vertex) error {
	differentiated := func(v *vertex) bool { return v.node.Deriv() != nil }
	losses := 0
	for _, v := range order {
		if !differentiated(v) || slices.ContainsFunc(v.consumers, differentiated) {
			continue
		}
		seed := v.node.Deriv()
		if !inspect.IsConstant(seed) {
			continue // G.Backpropagate with gradients of the caller's, which may have several outputs
		}
		if losses++; losses > 1 || seed.DerivOf()[0] != v.node {
			return errTwoLosses
		}
	}
	return nil
}

// classify tells the passes apart, and returns the ID of the last node that G.Grad made.
func classify(order []*vertex) (last int64) {
	for _, v := range slices.Backward(order) {
		v.feedsLoss = v.node.Deriv() != nil || slices.ContainsFunc(v.consumers, func(c *vertex) bool { return c.feedsLoss })
	}
	first := int64(math.MaxInt64)
	for _, v := range order {
		if v.feedsLoss || len(v.operands) == 0 {
			continue
		}
		// G.Grad also marks the sizes that it uses, which forward nodes may share.
		marked := len(v.node.DerivOf()) > 0 || inspect.Derived(v.node) && v.kind != inspect.Size
		if marked {
			first, last = min(first, v.node.ID()), max(last, v.node.ID())
		}
		v.gradient = marked || slices.ContainsFunc(v.operands, func(o *vertex) bool { return o.gradient })
	}
	for _, v := range slices.Backward(order) {
		helper := v.node.ID() > first && len(v.operands) > 0 && len(v.consumers) > 0 &&
			!slices.ContainsFunc(v.consumers, func(c *vertex) bool { return !c.backward })
		v.backward = v.gradient || helper
	}
	return last
}

// checkUses refuses nodes that would act on a gradient before it has been reduced.
func checkUses(order []*vertex, last int64, params G.Nodes) error {
	for _, v := range order {
		if v.kind == inspect.Set {
			return fmt.Errorf("G.Set updates %s inside the graph, where each rank sees only its own gradients; "+
				"update it after RunAll, with a solver or G.Let", v.operands[0].node.Name())
		}
	}
	for _, v := range order {
		for _, o := range v.operands {
			if v.node.ID() > last && o.gradient && len(o.params) > 0 {
				return fmt.Errorf("the graph uses the gradient of %s, through G.Read or another op, before it is averaged "+
					"over the ranks; call the parameter's Grad method after RunAll instead", params[o.params[0]].Name())
			}
		}
	}
	return nil
}
