package replay

import (
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
	"github.com/lockstep-go/lockstep/internal/kernel"
)

// A step computes one node.
type step struct {
	*vertex
	inputs      []*step
	shape       tensor.Shape
	dtype       tensor.Dtype
	binding     *G.Value // where the node's Value method looks; nil if we leave that alone
	readInto    *G.Value // the target of a G.Read
	replacement Func
	fast        *shortcut

	inPlace bool          // fast may overwrite its first operand
	kept    bool          // the user may hold on to the value, so each pass needs new memory for it
	scratch *tensor.Dense // otherwise, the memory that fast uses in every pass

	witnesses []int // see Program.Remember

	operands []G.Value
	value    G.Value
}

func newStep(v *vertex) *step {
	s := &step{vertex: v, operands: make([]G.Value, len(v.operands))}
	switch {
	case v.kind == inspect.Read:
		s.readInto = inspect.ReadTarget(v.node.Op())
		return s
	case v.node.IsVar(), inspect.IsConstant(v.node):
	case len(v.params) == 0:
		s.binding = inspect.Binding(v.node)
	}
	s.shape, s.dtype = v.node.Shape(), v.node.Dtype()
	s.fast = shortcutFor(v)
	return s
}

// planMemory decides where s's result goes. It has been called on s's consumers.
func (s *step) planMemory() {
	// Broadcast copies and the masks that backward nodes use are made inside gorgonia's helpers.
	hidden := s.backward || s.kind == inspect.Repeat ||
		s.fast != nil && s.fast.mask && slices.ContainsFunc(s.consumers, func(c *vertex) bool { return c.backward })
	s.kept = s.kept || !hidden || slices.ContainsFunc(s.node.DerivOf(), (*G.Node).IsVar) && len(s.params) == 0
	if s.fast == nil {
		for _, in := range s.inputs {
			in.kept = in.kept || s.kept // the op may return its operand's memory
		}
		return
	}
	// The tape machine overwrites such an operand too.
	first := s.inputs[0]
	s.inPlace = s.fast.elementwise && first.fast != nil && len(first.consumers) == 1 && !first.inputGradient()
	if s.inPlace {
		first.kept = first.kept || s.kept
	}
}

// train computes s and adds it to the gradients that it stands for.
func (s *step) train(gradients [][]byte) (err error) {
	defer s.explain(&err)
	if s.addDirectly(gradients) {
		return nil
	}
	if err := s.compute(s.replacement); err != nil {
		return err
	}
	for _, param := range s.params {
		if err := Add(gradients[param], s.dtype, s.value); err != nil {
			return err
		}
	}
	return nil
}

func (s *step) forward() (err error) {
	defer s.explain(&err)
	return s.compute(nil)
}

// explain turns a panic into an error, and names the node in any error.
func (s *step) explain(err *error) {
	if r := recover(); r != nil {
		*err = fmt.Errorf("panic: %v", r)
	}
	if *err != nil {
		*err = fmt.Errorf("computing %s: %w", s.node.Name(), *err)
	}
}

func (s *step) compute(replacement Func) (err error) {
	for i, in := range s.inputs {
		s.operands[i] = in.value
	}
	switch {
	case s.node.IsVar():
		s.value = s.node.Value()
		useStandardEngine(s.value)
	case s.readInto != nil:
		return read(s.readInto, s.operands[0])
	case replacement != nil:
		s.value, err = replacement(s.operands)
	case s.takeShortcut():
	case s.kind == inspect.MaxPoolGrad:
		s.value, err = s.maxPoolGradient()
	default:
		s.value, err = s.callOp()
	}
	if err != nil {
		return err
	}
	if s.binding != nil {
		useStandardEngine(s.value)
		*s.binding = s.value
	}
	return nil
}

// callOp calls the op as the tape machine does when every operand is still needed.
func (s *step) callOp() (G.Value, error) {
	op := s.node.Op()
	if into, ok := op.(G.UsePreallocDoer); ok && op.ReturnsPtr() && op.CallsExtern() {
		if s.node.IsScalar() {
			return into.UsePreallocDo(zeroScalar(s.dtype), s.operands...)
		}
		return into.UsePreallocDo(s.newTensor(), s.operands...)
	}
	return op.Do(s.operands...)
}

// maxPoolGradient gives NaN where the op panics: at a window of NaNs, which has no maximum.
// That step can then be skipped like any other whose gradient is not finite.
func (s *step) maxPoolGradient() (v G.Value, err error) {
	defer func() {
		if r := recover(); r != nil {
			pooled, _ := inspect.Packed(s.operands[0])
			switch result := s.newTensor(); {
			case s.dtype == tensor.Float32 && !kernel.AllFinite(inspect.As[float32](pooled)):
				v, err = result, result.Memset(float32(math.NaN()))
			case s.dtype == tensor.Float64 && !kernel.AllFinite(inspect.As[float64](pooled)):
				v, err = result, result.Memset(math.NaN())
			default:
				panic(r)
			}
		}
	}()
	return s.callOp()
}

func (s *step) takeShortcut() bool {
	if s.fast == nil {
		return false
	}
	a, b, ok := s.plainOperands()
	if !ok {
		return false
	}
	result := s.result()
	s.fast.run(result.Raw, a, b)
	s.value = result
	return true
}

func (s *step) result() *tensor.Dense {
	if s.inPlace {
		if first, ok := s.inputs[0].value.(*tensor.Dense); ok {
			return first.ShallowClone() // two nodes with one header would each hand it to the pool when unbound
		}
	}
	if s.kept {
		return s.newTensor()
	}
	// Some ops leave an operand reshaped, and unbinding a node hands its tensor to gorgonia's pool.
	if _, ok := s.plain(s.scratch); !ok || s.binding != nil && *s.binding == nil {
		s.scratch = s.newTensor()
	}
	return s.scratch
}

// plainOperands returns the memory of the shortcut's operands, if they are what it was planned for.
func (s *step) plainOperands() (a, b []byte, ok bool) {
	first, second := s.inputs[s.fast.first], s.inputs[s.fast.second]
	a, okA := first.plain(first.value)
	b, okB := second.plain(second.value)
	return a, b, okA && okB
}

// plain returns v's memory if v is laid out as s's node promises.
func (s *step) plain(v G.Value) ([]byte, bool) {
	memory, ok := inspect.Bytes(v)
	return memory, ok && v.Dtype() == s.dtype && slices.Equal(v.Shape(), s.shape)
}

func (s *step) newTensor() *tensor.Dense {
	return tensor.New(tensor.Of(s.dtype), tensor.WithShape(s.shape...), tensor.WithEngine(G.StandardEngine{}))
}

func zeroScalar(dtype tensor.Dtype) G.Value {
	switch dtype {
	case tensor.Float32:
		return G.NewF32(0)
	case tensor.Float64:
		return G.NewF64(0)
	case tensor.Int64:
		return G.NewI64(0)
	case tensor.Int32:
		return G.NewI32(0)
	case tensor.Uint8:
		return G.NewU8(0)
	case tensor.Bool:
		return G.NewB(false)
	}
	return G.NewI(0)
}

func read(into *G.Value, v G.Value) (err error) {
	if *into == nil {
		*into, err = G.CloneValue(v)
		return err
	}
	_, err = G.Copy(*into, v)
	return err
}
