package pgtest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/cmplx"
	"math/rand/v2"

	"github.com/lockstep-go/lockstep/pg"
)

// This file is the serial reference. It shares no arithmetic with the backends.

// period is how many elements pass before a rank's data repeats. Repeating makes large cases cheap to check,
// and a prime keeps a misplaced piece from going unseen.
const period = 251

func isFloat(t pg.DType) bool {
	return t == pg.Float32 || t == pg.Float64 || t == pg.Float16 || t == pg.BFloat16
}
func isComplex(t pg.DType) bool { return t == pg.Complex64 || t == pg.Complex128 }
func isInteger(t pg.DType) bool { return !isFloat(t) && !isComplex(t) }
func isSigned(t pg.DType) bool {
	return t == pg.Int8 || t == pg.Int16 || t == pg.Int32 || t == pg.Int64
}

func reductionsOf(t pg.DType) []pg.ReduceOp {
	switch {
	case isComplex(t):
		return []pg.ReduceOp{pg.Sum, pg.Avg}
	case isFloat(t):
		return []pg.ReduceOp{pg.Sum, pg.Avg, pg.Product, pg.Min, pg.Max, pg.PreMulSum}
	}
	return []pg.ReduceOp{pg.Sum, pg.Product, pg.Min, pg.Max, pg.BitAnd, pg.BitOr, pg.BitXor}
}

func factorOf(rank int) float64 { return []float64{0.5, 2, 1}[rank%3] }

func bitsOf(element []byte) uint64 {
	var padded [8]byte
	copy(padded[:], element)
	return binary.LittleEndian.Uint64(padded[:])
}

func appendBits(data []byte, bits uint64, size int) []byte {
	return binary.LittleEndian.AppendUint64(data, bits)[:len(data)+size]
}

func appendNumber(data []byte, t pg.DType, x complex128) []byte {
	switch t {
	case pg.Float16:
		return appendBits(data, uint64(pg.ToF16(float32(real(x)))), 2)
	case pg.BFloat16:
		return appendBits(data, uint64(pg.ToBF16(float32(real(x)))), 2)
	case pg.Float32:
		return appendBits(data, uint64(math.Float32bits(float32(real(x)))), 4)
	case pg.Float64:
		return appendBits(data, math.Float64bits(real(x)), 8)
	case pg.Complex64:
		return appendNumber(appendNumber(data, pg.Float32, x), pg.Float32, complex(imag(x), 0))
	default:
		return appendNumber(appendNumber(data, pg.Float64, x), pg.Float64, complex(imag(x), 0))
	}
}

func numberOf(element []byte, t pg.DType) complex128 {
	switch bits := bitsOf(element); t {
	case pg.Float16:
		return complex(float64(pg.F16(bits).Float32()), 0)
	case pg.BFloat16:
		return complex(float64(pg.BF16(bits).Float32()), 0)
	case pg.Float32:
		return complex(float64(math.Float32frombits(uint32(bits))), 0)
	case pg.Float64:
		return complex(math.Float64frombits(bits), 0)
	case pg.Complex64:
		return complex(real(numberOf(element, pg.Float32)), real(numberOf(element[4:], pg.Float32)))
	default:
		return complex(real(numberOf(element, pg.Float64)), real(numberOf(element[8:], pg.Float64)))
	}
}

// pattern returns n elements, at most one period, of a rank's data. Its sums and products are exact in any order.
func pattern(seed uint64, rank int, t pg.DType, op pg.ReduceOp, n int) (data []byte) {
	random := rand.New(rand.NewPCG(seed, uint64(rank)))
	for range min(n, period) {
		small := func() float64 { return float64(random.IntN(7) - 3) }
		switch {
		case t == pg.Bool:
			data = append(data, byte(random.IntN(2)))
		case isInteger(t):
			data = appendBits(data, random.Uint64(), t.Size())
		case op == pg.Product && rank >= 8:
			data = appendNumber(data, t, complex(math.Copysign(1, small()), 0))
		case op == pg.Product:
			data = appendNumber(data, t, complex([]float64{-2, -1, 0.5, 1, 2}[random.IntN(5)], 0))
		default:
			data = appendNumber(data, t, complex(small(), small()))
		}
	}
	return data
}

func tile(pattern []byte, size int) []byte {
	if size == 0 {
		return nil
	}
	return bytes.Repeat(pattern, size/len(pattern)+1)[:size]
}

// fold reduces the ranks' data one element at a time.
func fold(byRank [][]byte, t pg.DType, op pg.ReduceOp) (result []byte) {
	size := t.Size()
	for at := 0; at < len(byRank[0]); at += size {
		if isInteger(t) {
			total := bitsOf(byRank[0][at : at+size])
			for _, data := range byRank[1:] {
				total = combineIntegers(t, op, total, bitsOf(data[at:at+size]))
			}
			result = appendBits(result, total, size)
			continue
		}
		var total complex128
		for rank, data := range byRank {
			total = combineNumbers(op, rank, total, numberOf(data[at:at+size], t))
		}
		if op == pg.Avg {
			total = complex(real(total)/float64(len(byRank)), imag(total)/float64(len(byRank)))
		}
		result = appendNumber(result, t, total)
	}
	return result
}

func combineNumbers(op pg.ReduceOp, rank int, total, x complex128) complex128 {
	switch {
	case op == pg.PreMulSum:
		return total + complex(real(x)*factorOf(rank), 0)
	case rank == 0:
		return x
	case op == pg.Product:
		return total * x
	case op == pg.Min:
		return complex(min(real(total), real(x)), 0)
	case op == pg.Max:
		return complex(max(real(total), real(x)), 0)
	}
	return total + x
}

func combineIntegers(t pg.DType, op pg.ReduceOp, a, b uint64) uint64 {
	less := a < b
	if shift := 64 - 8*t.Size(); isSigned(t) {
		less = int64(a<<shift) < int64(b<<shift)
	}
	switch {
	case op == pg.BitOr, op == pg.Sum && t == pg.Bool:
		return a | b
	case op == pg.BitAnd:
		return a & b
	case op == pg.BitXor:
		return a ^ b
	case op == pg.Sum:
		return a + b
	case op == pg.Product:
		return a * b
	case less == (op == pg.Min):
		return a
	}
	return b
}

// differ reports the first element of got that is further than tolerance from want's; at 0 the bits must be equal.
func differ(t pg.DType, got, want []byte, tolerance float64) error {
	if len(got) != len(want) {
		return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	for at := 0; at < len(want); at += t.Size() {
		x, y := got[at:at+t.Size()], want[at:at+t.Size()]
		switch {
		case bytes.Equal(x, y):
		case isInteger(t):
			return fmt.Errorf("element %d is %#x, want %#x", at/t.Size(), bitsOf(x), bitsOf(y))
		case tolerance == 0 || !(cmplx.Abs(numberOf(x, t)-numberOf(y, t)) <= tolerance):
			return fmt.Errorf("element %d is %v, want %v", at/t.Size(), numberOf(x, t), numberOf(y, t))
		}
	}
	return nil
}

// roundingOf allows for an average of numbers up to 3 that divides before it adds, as native libraries may.
func roundingOf(t pg.DType, ranks int) float64 {
	epsilon := map[pg.DType]float64{
		pg.Float16: 0x1p-11, pg.BFloat16: 0x1p-8, pg.Float32: 0x1p-24, pg.Complex64: 0x1p-23, pg.Float64: 0x1p-53, pg.Complex128: 0x1p-52,
	}
	return 3 * epsilon[t] * float64(ranks+1)
}
