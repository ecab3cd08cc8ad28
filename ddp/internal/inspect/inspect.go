// Package inspect reads what gorgonia keeps private. Every use of its field
// and type names is here, and so is every reinterpretation of a value's memory.
//
// A function panics if gorgonia's layout is not the one it knows. The package's
// tests catch that at an upgrade, and ddp.New turns it into an error.
package inspect

import (
	"fmt"
	"reflect"
	"strings"

	// gorgonia panics at start with the version of this module that it asks
	// for. The import makes users' builds inherit a working one.
	_ "go4.org/unsafe/assume-no-moving-gc"
	G "gorgonia.org/gorgonia"
)

// field returns the address of the named field of *owner.
func field[T, Owner any](owner *Owner, name string) *T {
	return addressOf[T](reflect.ValueOf(owner).Elem().FieldByName(name), name)
}

func addressOf[T any](f reflect.Value, name string) *T {
	if !f.IsValid() || f.Type() != reflect.TypeFor[T]() {
		panic(fmt.Sprintf("this version of gorgonia is not supported: it has no field %s of type %v", name, reflect.TypeFor[T]()))
	}
	return (*T)(f.Addr().UnsafePointer())
}

// opField returns the address of a field of op, or of a copy if op is not a pointer.
func opField[T any](op G.Op, name string) *T {
	v := reflect.ValueOf(op)
	if v.Kind() != reflect.Pointer {
		addressable := reflect.New(v.Type())
		addressable.Elem().Set(v)
		v = addressable
	}
	return addressOf[T](v.Elem().FieldByName(name), name)
}

// Operands returns the inputs of n's op, in order. ExprGraph.From is no
// substitute: it answers from a cache that goes stale when a node is removed.
func Operands(n *G.Node) G.Nodes { return *field[G.Nodes](n, "children") }

// Binding returns the place from which n.Value reads.
func Binding(n *G.Node) *G.Value { return field[G.Value](n, "boundTo") }

// Claim returns a flag on n that gorgonia uses only while it draws a graph.
func Claim(n *G.Node) *bool { return field[bool](n, "ofInterest") }

// Derived reports whether G.Grad has marked n as a gradient, wanted or not.
func Derived(n *G.Node) bool {
	group := *field[string](n, "group")
	return group == "gradients" || group == "undifferentiated nodes"
}

// A Kind is the name of one of gorgonia's op types.
type Kind string

// The kinds that get special treatment.
const (
	BatchNormGrad  Kind = "batchnormDiffOp"
	ConstantScalar Kind = "constantScalar"
	ConstantTensor Kind = "constantTensor"
	Dropout        Kind = "dropoutOp"
	Elementwise    Kind = "elemBinOp"
	LinearAlgebra  Kind = "linAlgBinOp"
	LookupGrad     Kind = "byIndicesOpDiffOp"
	MaxPoolGrad    Kind = "maxPoolDiffOp"
	Read           Kind = "readOp"
	Repeat         Kind = "repeatOp"
	Set            Kind = "letOp"
	Size           Kind = "sizeOp"
	Transpose      Kind = "transposeOp"
)

// KindOf returns the kind of n's op, or "" for an input or an op that is not gorgonia's.
func KindOf(n *G.Node) Kind {
	if n.Op() == nil {
		return ""
	}
	t := reflect.TypeOf(n.Op())
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.PkgPath() != "gorgonia.org/gorgonia" {
		return ""
	}
	return Kind(t.Name())
}

// IsConstant reports whether n came from G.NewConstant.
func IsConstant(n *G.Node) bool {
	kind := KindOf(n)
	return kind == ConstantScalar || kind == ConstantTensor
}

// Name returns the name that n was given, or "".
func Name(n *G.Node) string { return *field[string](n, "name") }

// GraphName returns the name that g was given, or "".
func GraphName(g *G.ExprGraph) string { return *field[string](g, "name") }

// HasOwnGradient reports whether a gradient is bound to n, as BindDualValues and the Lisp machine do.
func HasOwnGradient(n *G.Node) bool {
	bound := *Binding(n)
	return bound != nil && reflect.TypeOf(bound).String() == "*gorgonia.dualValue"
}

// ReadTarget returns the variable that a Read op fills.
func ReadTarget(op G.Op) *G.Value { return *opField[*G.Value](op, "into") }

// Operator returns an Elementwise op's symbol, and whether a comparison gives numbers rather than booleans.
func Operator(op G.Op) (symbol string, numeric bool) {
	symbol, _, _ = strings.Cut(op.String(), " ")
	return symbol, *opField[bool](op, "retSame")
}

// MatrixProduct reports whether a LinearAlgebra op multiplies two matrices, and which of them it transposes.
func MatrixProduct(op G.Op) (transA, transB, ok bool) {
	ok = strings.ReplaceAll(op.String(), "ᵀ", "") == "A × B"
	return *opField[bool](op, "transA"), *opField[bool](op, "transB"), ok
}

// RepeatAxis returns the axis of a Repeat op.
func RepeatAxis(op G.Op) int { return *opField[int](op, "along") }

// LookupAxis returns the axis of a LookupGrad op.
func LookupAxis(op G.Op) int { return *opField[int](op, "axis") }

// Permutation returns the axes of a Transpose op.
func Permutation(op G.Op) []int { return *opField[[]int](op, "pattern") }

// DropProbability returns the probability of a Dropout op.
func DropProbability(op G.Op) float64 { return *opField[float64](op, "probability") }

// BatchNormOf returns the forward op of a BatchNormGrad op.
func BatchNormOf(op G.Op) *G.BatchNormOp { return *opField[*G.BatchNormOp](op, "BatchNormOp") }

// BatchNormSettings returns the arguments that G.BatchNorm was given.
func BatchNormSettings(op *G.BatchNormOp) (momentum, epsilon float64) {
	return *field[float64](op, "momentum"), *field[float64](op, "epsilon")
}

// BatchNormTraining returns op's mode, which can be set here without erasing its statistics as SetTraining does.
func BatchNormTraining(op *G.BatchNormOp) *bool { return field[bool](op, "training") }
