package pg

import (
	"fmt"
	"math"
	"strconv"

	"github.com/lockstep-go/lockstep/internal/kernel"
)

// DType is the type of a Buffer's elements.
type DType uint8

// The element types.
const (
	Float32 DType = iota + 1
	Float64
	Float16
	BFloat16
	Int8
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Bool
	Complex64
	Complex128
)

var dtypes = [...]struct {
	name string
	size int
}{
	Float32: {"float32", 4}, Float64: {"float64", 8}, Float16: {"float16", 2}, BFloat16: {"bfloat16", 2},
	Int8: {"int8", 1}, Int16: {"int16", 2}, Int32: {"int32", 4}, Int64: {"int64", 8},
	Uint8: {"uint8", 1}, Uint16: {"uint16", 2}, Uint32: {"uint32", 4}, Uint64: {"uint64", 8},
	Bool: {"bool", 1}, Complex64: {"complex64", 8}, Complex128: {"complex128", 16},
}

// Size returns the bytes in one element, or 0 if t is not a type.
func (t DType) Size() int {
	if int(t) >= len(dtypes) {
		return 0
	}
	return dtypes[t].size
}

func (t DType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("DType(%d)", uint8(t))
	}
	return dtypes[t].name
}

// MarshalText returns the type's name, as in "float32".
func (t DType) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads whatever MarshalText writes.
func (t *DType) UnmarshalText(text []byte) error {
	for number := range math.MaxUint8 + 1 {
		if DType(number).String() == string(text) {
			*t = DType(number)
			return nil
		}
	}
	return invalidf("%q is not an element type", text)
}

func (t DType) isFloat() bool   { return t >= Float32 && t <= BFloat16 }
func (t DType) isComplex() bool { return t == Complex64 || t == Complex128 }

// Element is a Go type that a Buffer can hold. int and uint count as the integer type of their width.
type Element interface {
	float32 | float64 | F16 | BF16 | int8 | int16 | int32 | int64 | int |
		uint8 | uint16 | uint32 | uint64 | uint | bool | complex64 | complex128
}

func dtypeOf[T Element]() DType {
	const narrowInt = 2 - strconv.IntSize/32 // 1 where int has 32 bits
	switch any((*T)(nil)).(type) {
	case *float32:
		return Float32
	case *float64:
		return Float64
	case *F16:
		return Float16
	case *BF16:
		return BFloat16
	case *int8:
		return Int8
	case *int16:
		return Int16
	case *int32:
		return Int32
	case *int64:
		return Int64
	case *int:
		return Int64 - narrowInt
	case *uint8:
		return Uint8
	case *uint16:
		return Uint16
	case *uint32:
		return Uint32
	case *uint64:
		return Uint64
	case *uint:
		return Uint64 - narrowInt
	case *bool:
		return Bool
	case *complex64:
		return Complex64
	default:
		return Complex128
	}
}

// F16 holds the bits of an IEEE half-precision number, the element of a Float16 buffer.
type F16 uint16

// ToF16 rounds x to the nearest F16, ties to even.
func ToF16(x float32) F16 {
	var bits [1]uint16
	kernel.ToFloat16(bits[:], []float32{x}, 1)
	return F16(bits[0])
}

// Float32 returns h exactly.
func (h F16) Float32() float32 {
	var x [1]float32
	kernel.FromFloat16(x[:], []uint16{uint16(h)}, 1)
	return x[0]
}

// BF16 holds the bits of a bfloat16 number, the element of a BFloat16 buffer.
type BF16 uint16

// ToBF16 rounds x to the nearest BF16, ties to even.
func ToBF16(x float32) BF16 {
	var bits [1]uint16
	kernel.ToBFloat16(bits[:], []float32{x}, 1)
	return BF16(bits[0])
}

// Float32 returns h exactly.
func (h BF16) Float32() float32 {
	var x [1]float32
	kernel.FromBFloat16(x[:], []uint16{uint16(h)}, 1)
	return x[0]
}
