package inspect

import (
	"bytes"
	"unsafe"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Float is the element type of a parameter.
type Float interface{ float32 | float64 }

// Bytes returns the memory of a float scalar, or of a dense tensor whose elements lie in
// row-major order without gaps. For any other value it returns false.
func Bytes(v G.Value) ([]byte, bool) {
	switch v := v.(type) {
	case *G.F32:
		return scalarBytes(v)
	case *G.F64:
		return scalarBytes(v)
	case *tensor.Dense:
		if v == nil || v.Dtype().Type == nil || !v.IsNativelyAccessible() || v.RequiresIterator() || v.DataOrder().IsColMajor() {
			return nil, false
		}
		return v.Raw, len(v.Raw) == v.Shape().TotalSize()*int(v.Dtype().Size())
	}
	return nil, false
}

func scalarBytes[T G.F32 | G.F64](v *T) ([]byte, bool) {
	if v == nil {
		return nil, false
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)), true
}

// Packed is Bytes for reading only: it copies a tensor that is sliced or transposed.
func Packed(v G.Value) ([]byte, bool) {
	if b, ok := Bytes(v); ok {
		return b, true
	}
	if dense, ok := v.(*tensor.Dense); ok && dense != nil {
		return Bytes(dense.Materialize())
	}
	return nil, false
}

// As views b as a slice of T.
func As[T any](b []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(element)))
}

// AllZero reports whether every bit of b is clear.
func AllZero(b []byte) bool {
	// Comparing b with itself, shifted, runs at the speed of the runtime's vectorised comparison.
	const shift = 64
	head := b[:min(shift, len(b))]
	for _, x := range head {
		if x != 0 {
			return false
		}
	}
	return bytes.Equal(b[len(head):], b[:len(b)-len(head)])
}
