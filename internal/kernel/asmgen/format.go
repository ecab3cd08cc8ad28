package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	. "github.com/mmcloughlin/avo/reg"
)

// format moves elements between memory and vectors of the accumulator's precision. Its functions take one vector or
// two, and with scalar set move only the first lane of one.
type format struct {
	size  int
	load  func(from Mem, to []VecPhysical, scalar bool)
	pack  func(v []VecPhysical) // prepares for any number of stores
	store func(from []VecPhysical, to Mem, scalar bool)
}

func wide(p precision) format {
	moveScalar := VMOVSS
	if p.size == 8 {
		moveScalar = VMOVSD
	}
	return format{
		size: p.size,
		load: func(from Mem, to []VecPhysical, scalar bool) {
			for i, v := range to {
				if scalar {
					moveScalar(from, v.AsX())
				} else {
					VMOVUPS(from.Offset(i*vectorBytes), v)
				}
			}
		},
		pack: func([]VecPhysical) {},
		store: func(from []VecPhysical, to Mem, scalar bool) {
			for i, v := range from {
				if scalar {
					moveScalar(v.AsX(), to)
				} else {
					VMOVUPS(v, to.Offset(i*vectorBytes))
				}
			}
		},
	}
}

// narrow is a 16-bit format, given its conversions of eight elements.
func narrow(widen func(from Op, to VecPhysical), round func(VecPhysical)) format {
	return format{
		size: 2,
		load: func(from Mem, to []VecPhysical, scalar bool) {
			for i, v := range to {
				if scalar {
					VPBROADCASTW(from, v.AsX())
					widen(v.AsX(), v)
				} else {
					widen(from.Offset(i*vectorBytes/2), v)
				}
			}
		},
		pack: func(vs []VecPhysical) {
			for _, v := range vs {
				round(v)
			}
			if len(vs) == 2 { // Stores are the bottleneck, so make one of two.
				VINSERTI128(U8(1), vs[1].AsX(), vs[0], vs[0])
			}
		},
		store: func(from []VecPhysical, to Mem, scalar bool) {
			switch {
			case scalar:
				VPEXTRW(U8(0), from[0].AsX(), to)
			case len(from) == 1:
				VMOVDQU(from[0].AsX(), to)
			default:
				VMOVDQU(from[0], to)
			}
		},
	}
}

func float16() format {
	return narrow(
		func(from Op, to VecPhysical) { VCVTPH2PS(from, to) },
		func(v VecPhysical) { VCVTPS2PH(U8(0), v, v.AsX()) },
	)
}

// roundBFloat16 leaves the nearest bfloat16 in the top half of each lane, and so would ruin most NaNs.
func roundBFloat16(v VecPhysical) {
	odd := scratch[0]
	VPSRLD(U8(16), v, odd)
	VPAND(ones, odd, odd)
	VPADDD(bias, v, v)
	VPADDD(odd, v, v)
}

func bfloat16() format {
	return narrow(
		func(from Op, to VecPhysical) {
			VPMOVZXWD(from, to)
			VPSLLD(U8(16), to, to)
		},
		func(v VecPhysical) {
			roundBFloat16(v)
			VPSRLD(U8(16), v, v)
			VEXTRACTI128(U8(1), v, scratch[0].AsX())
			VPACKUSDW(scratch[0].AsX(), v.AsX(), v.AsX())
		},
	)
}

// interleavedBFloat16 puts the even elements in the first of two vectors and the odd ones in the second, which needs
// no shuffle. It must be the format of both the sources and the destinations.
func interleavedBFloat16() format {
	plain := bfloat16()
	return format{
		size: 2,
		load: func(from Mem, to []VecPhysical, scalar bool) {
			if len(to) == 1 {
				plain.load(from, to, scalar)
				return
			}
			VMOVDQU(from, to[1])
			VPSLLD(U8(16), to[1], to[0])
			VPAND(topHalf, to[1], to[1])
		},
		pack: func(v []VecPhysical) {
			if len(v) == 1 {
				plain.pack(v)
				return
			}
			roundBFloat16(v[0])
			roundBFloat16(v[1])
			VPSRLD(U8(16), v[0], v[0])
			VPBLENDW(U8(0xaa), v[1], v[0], v[0])
		},
		store: plain.store,
	}
}
