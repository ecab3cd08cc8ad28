package pg

import "fmt"

// ReduceOp is how a reduction combines the ranks' elements.
//
// The Go backends accumulate Float16 and BFloat16 in float32 and round once. Integers wrap. On Bool, Sum and Max
// mean or, Product and Min mean and.
type ReduceOp uint8

// The reductions.
const (
	Sum       ReduceOp = iota + 1
	Avg                // the sum divided by the group's size; floating-point and complex types
	Product            // any type but complex
	Min                // any type but complex; NaN if any element is
	Max                // as Min
	BitAnd             // integers and Bool
	BitOr              // as BitAnd
	BitXor             // as BitAnd
	PreMulSum          // the sum of each rank's elements times its own factor, made by Op.PreMul; floating-point types
)

var reduceNames = [...]string{
	Sum: "sum", Avg: "avg", Product: "product", Min: "min", Max: "max",
	BitAnd: "bitand", BitOr: "bitor", BitXor: "bitxor", PreMulSum: "premulsum",
}

func (r ReduceOp) String() string {
	if r < Sum || r > PreMulSum {
		return fmt.Sprintf("ReduceOp(%d)", uint8(r))
	}
	return reduceNames[r]
}

func (r ReduceOp) definedOn(t DType) bool {
	switch r {
	case Sum:
		return true
	case Avg:
		return t.isFloat() || t.isComplex()
	case Product, Min, Max:
		return !t.isComplex()
	case BitAnd, BitOr, BitXor:
		return !t.isFloat() && !t.isComplex()
	case PreMulSum:
		return t.isFloat()
	default:
		return false
	}
}
