package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	. "github.com/mmcloughlin/avo/reg"
)

// scanLanes is how many elements the scans take at a time, and the number of partial sums of squares.
const scanLanes = 16

func (p precision) element(base, index Register) Mem {
	return Mem{Base: base, Index: index, Scale: uint8(p.size)}
}

func allFinite(p precision) {
	function("allFinite"+p.name, "func(s *float"+p.name+", n int) bool", "checks n elements, a multiple of 16.")
	s, n, index := argument("s"), argument("n"), zeroIndex()
	bad := Y0
	VXORPS(bad, bad, bad)
	loop("blocks", index, n, scanLanes, func() {
		for i := range scanLanes / p.lanes() {
			// x - x has a bit set only where x is infinite or NaN.
			VMOVUPS(p.element(s, index).Offset(i*vectorBytes), Y1)
			p.sub(Y1, Y1, Y1)
			VORPS(Y1, bad, bad)
		}
	})
	result := GP8()
	VPTEST(bad, bad)
	SETEQ(result)
	Store(result, ReturnIndex(0))
	finish()
}

func sumSquares(p precision) {
	function("sumSquares"+p.name, "func(lanes *[16]float64, s *float"+p.name+", n int)",
		"adds the squares of n elements, a multiple of 16, to the lanes in turn.")
	lanes, s, n, index := argument("lanes"), argument("s"), argument("n"), zeroIndex()
	sums, x := vectors[:scanLanes/double.lanes()], Y8
	for i, sum := range sums {
		VMOVUPS(Mem{Base: lanes, Disp: i * vectorBytes}, sum)
	}
	loop("blocks", index, n, scanLanes, func() {
		for i, sum := range sums {
			from := p.element(s, index).Offset(i * double.lanes() * p.size)
			if p.size == 4 {
				VCVTPS2PD(from, x)
			} else {
				VMOVUPS(from, x)
			}
			VMULPD(x, x, x)
			VADDPD(x, sum, sum)
		}
	})
	for i, sum := range sums {
		VMOVUPS(sum, Mem{Base: lanes, Disp: i * vectorBytes})
	}
	finish()
}
