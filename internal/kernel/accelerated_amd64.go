package kernel

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const f16cBit = 1 << 29

// hasAVX2 can be turned off with GODEBUG=cpu.avx2=off.
var hasAVX2 = cpu.X86.HasAVX2 && cpuFeatures()&f16cBit != 0

// pieceLength is the most elements in one call of assembly, which the runtime cannot preempt: a longer run would hold
// up every garbage collection. The functions that make those calls are not inlined, because their stack checks are
// where the goroutine yields.
const pieceLength = 8192

// blockLength divides the lengths that all the assembly but the folds takes.
const blockLength = 16

// What a fold does with the sum.
const (
	keep = iota
	multiply
	divide
)

// accelerated does the reduction and returns true, or does nothing.
func (r *reduction) accelerated(t Type) bool {
	if !hasAVX2 || t > BFloat16 {
		return false
	}
	f := vectorFold{to: t, from: t, dsts: r.dsts, srcs: r.srcs}
	switch count := len(r.srcs); {
	case r.op == Sum:
	case r.op == PreMulSum:
		f.factors = &r.factors[0]
	case r.op != Avg:
		return false
	case count&(count-1) == 0: // The reciprocal is exact.
		f.finish, f.scale = multiply, 1/float64(count)
	default:
		f.finish, f.scale = divide, float64(count)
	}
	f.run()
	return true
}

// acceleratedFold sets dst to (a+b)*scale and returns true, or does nothing. b may be nil.
func acceleratedFold(to, from Type, dst, a, b []byte, scale float64) bool {
	if !hasAVX2 {
		return false
	}
	f := vectorFold{to: to, from: from, dsts: [][]byte{dst}, srcs: [][]byte{a, b}, finish: multiply, scale: scale}
	if b == nil {
		f.srcs = f.srcs[:1]
	}
	f.run()
	return true
}

// vectorFold is the arguments of a fold. If the types differ, one is Float32 and the other a half type.
type vectorFold struct {
	to, from   Type
	dsts, srcs [][]byte
	factors    *float64
	finish     int
	scale      float64
}

func (f *vectorFold) run() {
	n := len(f.srcs[0]) / 2
	switch f.from {
	case Float32:
		n /= 2
	case Float64:
		n /= 4
	}
	for lo := 0; lo < n; lo += pieceLength {
		f.piece(lo, min(lo+pieceLength, n))
	}
}

//go:noinline
func (f *vectorFold) piece(lo, hi int) {
	// A table of functions would move the arguments to the heap.
	switch [2]Type{f.from, f.to} {
	case [2]Type{Float32, Float32}:
		foldFloat32(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{Float64, Float64}:
		foldFloat64(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{Float16, Float16}:
		foldFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{BFloat16, BFloat16}:
		foldBFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{Float32, Float16}:
		foldToFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{Float32, BFloat16}:
		foldToBFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{Float16, Float32}:
		foldFromFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	case [2]Type{BFloat16, Float32}:
		foldFromBFloat16(f.dsts, f.srcs, f.factors, f.finish, f.scale, lo, hi)
	}
}

// inPieces covers the whole blocks among length elements, and returns how many elements that is.
func inPieces(length int, piece func(start, n int)) int {
	if !hasAVX2 {
		return 0
	}
	length -= length % blockLength
	for start := 0; start < length; start += pieceLength {
		yield(piece, start, min(pieceLength, length-start))
	}
	return length
}

//go:noinline
func yield(piece func(start, n int), start, n int) { piece(start, n) }

func as32[T float](p *T) *float32 { return (*float32)(unsafe.Pointer(p)) }

func as64[T float](p *T) *float64 { return (*float64)(unsafe.Pointer(p)) }

// acceleratedFinite checks the first elements of s, and returns how many.
func acceleratedFinite[T float](s []T) (done int, finite bool) {
	finite = true
	done = inPieces(len(s), func(i, n int) {
		if is32[T]() {
			finite = finite && allFinite32(as32(&s[i]), n)
		} else {
			finite = finite && allFinite64(as64(&s[i]), n)
		}
	})
	return done, finite
}

// acceleratedSquares sums the squares of the first elements of s, and returns how many.
func acceleratedSquares[T float](lanes *[squareLanes]float64, s []T) int {
	return inPieces(len(s), func(i, n int) {
		if is32[T]() {
			sumSquares32(lanes, as32(&s[i]), n)
		} else {
			sumSquares64(lanes, as64(&s[i]), n)
		}
	})
}

// accelerated updates the first elements, and returns how many.
func (c *SGD[T]) accelerated(weights, grad, velocity []T) int {
	floor, _ := floors[T]()
	return inPieces(len(weights), func(i, n int) {
		k, w, g, decays := &c.GradScale, &weights[i], &grad[i], c.WeightDecay != 0
		var v *T
		if velocity != nil {
			v = &velocity[i]
		}
		if is32[T]() {
			sgd32(as32(k), as32(w), as32(g), as32(v), float32(floor), c.Nesterov, decays, n)
		} else {
			sgd64(as64(k), as64(w), as64(g), as64(v), float64(floor), c.Nesterov, decays, n)
		}
	})
}

// accelerated updates the first elements, and returns how many.
func (c *Adam[T]) accelerated(weights, grad, mean, square []T) int {
	mFloor, vFloor := floors[T]()
	return inPieces(len(weights), func(i, n int) {
		k, w, g, m, v, decays := &c.GradScale, &weights[i], &grad[i], &mean[i], &square[i], c.WeightDecay != 0
		if is32[T]() {
			adam32(as32(k), as32(w), as32(g), as32(m), as32(v), float32(mFloor), float32(vFloor), decays, n)
		} else {
			adam64(as64(k), as64(w), as64(g), as64(m), as64(v), float64(mFloor), float64(vFloor), decays, n)
		}
	})
}
