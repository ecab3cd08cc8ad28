// Package replay runs a gorgonia graph and reports each parameter's gradient the moment it is final.
//
// It calls the graph's own ops, in the order of gorgonia's tape machine and with the same
// results, but on the caller's goroutine, so that a panic becomes an error and a context
// is heeded. It builds no second graph, so no two nodes can merge on their 32-bit hash.
package replay

import (
	"context"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// A Func computes a node's value from its operands, which it must leave as they are.
type Func func(operands []G.Value) (G.Value, error)

// A Program is the plan for running one graph. It is not safe for concurrent use.
type Program struct {
	steps []*step
}

// A Pass says where one forward and backward pass delivers its results.
type Pass struct {
	// Gradients holds the memory of each parameter's gradient, to which the pass adds.
	Gradients [][]byte
	// Backward is called once, when the forward pass has ended.
	Backward func()
	// Ready is called once for each parameter, when the pass is done with its gradient.
	Ready func(param int) error
}

// Compile plans the graph of params, which G.Grad has differentiated.
func Compile(params G.Nodes) (*Program, error) {
	order, err := analyse(params)
	if err != nil {
		return nil, err
	}
	p := &Program{}
	steps := make(map[*vertex]*step, len(order))
	for _, v := range order {
		if !v.live {
			continue
		}
		s := newStep(v)
		for _, o := range v.operands {
			s.inputs = append(s.inputs, steps[o])
		}
		steps[v] = s
		p.steps = append(p.steps, s)
	}
	for _, s := range slices.Backward(p.steps) {
		s.planMemory()
	}
	return p, nil
}

// Walk visits the nodes that a pass computes, in order, each with the parameters whose gradient it is.
func (p *Program) Walk(visit func(n *G.Node, gradientOf []int)) {
	for _, s := range p.steps {
		visit(s.node, s.params)
	}
}

// Replace makes training passes compute nodes with the given functions in place of their ops.
func (p *Program) Replace(with map[*G.Node]Func) {
	for _, s := range p.steps {
		s.replacement = with[s.node]
	}
}

// Train runs the forward and the backward pass.
func (p *Program) Train(ctx context.Context, pass Pass) error {
	if err := p.CheckInputs(); err != nil {
		return err
	}
	forward := true
	for _, s := range p.steps {
		if err := ctx.Err(); err != nil {
			return err
		}
		if forward && s.backward {
			forward = false
			pass.Backward()
		}
		if err := s.train(pass.Gradients); err != nil {
			return err
		}
		for _, param := range s.params {
			if err := pass.Ready(param); err != nil {
				return err
			}
		}
	}
	return nil
}

// Forward runs the forward pass alone, with the graph's own ops.
func (p *Program) Forward() error {
	if err := p.CheckInputs(); err != nil {
		return err
	}
	for _, s := range p.steps {
		if s.backward {
			continue
		}
		if err := s.forward(); err != nil {
			return err
		}
	}
	return nil
}

// CheckInputs returns an error if a pass would lack the value of an input.
func (p *Program) CheckInputs() error {
	for _, s := range p.steps {
		if s.node.IsVar() && s.node.Value() == nil {
			return fmt.Errorf("the input %s has no value; give it one with G.Let", s.node.Name())
		}
	}
	return nil
}

// useStandardEngine does to a value what gorgonia's machines do.
func useStandardEngine(v G.Value) {
	if t, ok := v.(*tensor.Dense); ok {
		if _, already := t.Engine().(G.StandardEngine); !already {
			tensor.WithEngine(G.StandardEngine{})(t)
		}
	}
}

// Add adds the gradient v to the memory dst, whose elements are of type dtype.
func Add(dst []byte, dtype tensor.Dtype, v G.Value) error {
	src, ok := inspect.Packed(v)
	if !ok || v.Dtype() != dtype || len(src) != len(dst) {
		return fmt.Errorf("a gradient of type %v and shape %v does not fit %d elements of %v",
			v.Dtype(), v.Shape(), len(dst)/int(dtype.Size()), dtype)
	}
	if dtype == tensor.Float32 {
		add[float32](dst, dst, src)
	} else {
		add[float64](dst, dst, src)
	}
	return nil
}
