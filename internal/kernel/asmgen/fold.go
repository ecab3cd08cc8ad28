package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	. "github.com/mmcloughlin/avo/reg"
)

// Y0 to Y7 are the accumulators.
var (
	scratch = []VecPhysical{Y8, Y9}
	factor  = Y10
	scale   = Y11
	ones    = Y12 // 1 in each lane
	bias    = Y13 // 0x7fff
	topHalf = Y14 // 0xffff0000

	secondFactor = Y15
)

const (
	sliceHeaderBytes = 24
	cacheLineBytes   = 64
	prefetchDistance = 512
)

func folds() {
	for _, f := range []fold{
		{name: "Float32", p: single, in: wide(single), out: wide(single), inPlace: true},
		{name: "Float64", p: double, in: wide(double), out: wide(double), inPlace: true},
		{name: "Float16", p: single, in: float16(), out: float16(), inPlace: true},
		{name: "BFloat16", p: single, in: interleavedBFloat16(), out: interleavedBFloat16(), inPlace: true, bfloat: true},
		{name: "ToFloat16", p: single, in: wide(single), out: float16()},
		{name: "ToBFloat16", p: single, in: wide(single), out: bfloat16(), bfloat: true},
		{name: "FromFloat16", p: single, in: float16(), out: wide(single)},
		{name: "FromBFloat16", p: single, in: bfloat16(), out: wide(single)},
	} {
		f.generate()
	}
}

// fold is a kernel that sums any number of sources in registers, and stores to any number of destinations.
type fold struct {
	name    string
	p       precision
	in, out format
	inPlace bool // in and out are the same
	bfloat  bool // out rounds to bfloat16, which needs the constants

	dsts, dstsEnd, srcs, srcsEnd, factors, finish, index Register

	cold []func() // code that is rarely run, and goes after the return
}

func (f *fold) generate() {
	function("fold"+f.name,
		"func(dsts, srcs [][]byte, factors *float64, finish int, scale float64, start, end int)",
		"sums elements start to end, times factors unless nil. Without factors, finish 1 multiplies by scale and 2 divides.")
	f.dsts, f.dstsEnd = sliceBounds("dsts")
	f.srcs, f.srcsEnd = sliceBounds("srcs")
	f.factors, f.finish, f.index = argument("factors"), argument("finish"), argument("start")
	end := argument("end")
	scaleArgument, err := Param("scale").Resolve()
	if err != nil {
		panic(err)
	}
	f.broadcast(scaleArgument.Addr, scale)
	if f.bfloat {
		VPCMPEQD(topHalf, topHalf, topHalf)
		VPSRLD(U8(31), topHalf, ones)
		VPSRLD(U8(17), topHalf, bias)
		VPSLLD(U8(16), topHalf, topHalf)
	}
	if f.inPlace {
		f.twoBuffers(end)
	}
	loop("blocks", f.index, end, 8*f.p.lanes(), func() { f.body("blocks", vectors[:8], false) })
	loop("vectors", f.index, end, f.p.lanes(), func() { f.body("vectors", vectors[:1], false) })
	loop("scalars", f.index, end, 1, func() { f.body("scalars", vectors[:1], true) })
	finish()
	for _, emit := range f.cold {
		emit()
	}
}

func sliceBounds(name string) (first, end Register) {
	first, end = Load(Param(name).Base(), GP64()), Load(Param(name).Len(), GP64())
	IMUL3Q(U8(sliceHeaderBytes), end, end)
	ADDQ(first, end)
	return first, end
}

// broadcast fills a vector with a float64, rounded to the accumulator's precision.
func (f *fold) broadcast(from Mem, to VecPhysical) {
	VBROADCASTSD(from, to)
	if f.p.size == 4 {
		VCVTPD2PSX(to.AsX(), to.AsX())
		VBROADCASTSS(to.AsX(), to)
	}
}

// pairs visits the accumulators two at a time, with their address in the slice whose header is at cursor.
func (f *fold) pairs(cursor Register, size int, acc []VecPhysical, visit func(Mem, []VecPhysical)) {
	data := GP64()
	MOVQ(Mem{Base: cursor}, data)
	f.pairsAt(data, size, acc, visit)
}

func (f *fold) pairsAt(base Register, size int, acc []VecPhysical, visit func(Mem, []VecPhysical)) {
	data := GP64()
	LEAQ(Mem{Base: base, Index: f.index, Scale: uint8(size)}, data)
	for i := 0; i < len(acc); i += 2 {
		visit(Mem{Base: data, Disp: i * f.p.lanes() * size}, acc[i:min(i+2, len(acc))])
	}
}

func (f *fold) body(name string, acc []VecPhysical, scalar bool) {
	label := func(part string) string { return name + "_" + part }
	TESTQ(f.factors, f.factors)
	JNZ(LabelRef(label("weighted")))
	f.accumulate(label("plain"), acc, scalar, false)
	JMP(LabelRef(label("finish")))
	Label(label("weighted"))
	f.accumulate(label("weighted"), acc, scalar, true)

	Label(label("finish"))
	CMPQ(f.finish, U8(1))
	JL(LabelRef(label("pack")))
	JE(LabelRef(label("multiply")))
	for _, v := range acc {
		f.p.div(scale, v, v)
	}
	JMP(LabelRef(label("pack")))
	Label(label("multiply"))
	for _, v := range acc {
		f.p.mul(scale, v, v)
	}

	Label(label("pack"))
	f.pack(name, acc)
	cursor := GP64()
	MOVQ(f.dsts, cursor)
	Label(label("store"))
	f.pairs(cursor, f.out.size, acc, func(to Mem, pair []VecPhysical) { f.out.store(pair, to, scalar) })
	ADDQ(U8(sliceHeaderBytes), cursor)
	CMPQ(cursor, f.dstsEnd)
	JNE(LabelRef(label("store")))
}

// pack makes the accumulators ready to store. Testing them all for NaN at once costs half as much as mending each.
func (f *fold) pack(name string, acc []VecPhysical) {
	found, nan, mask := scratch[0], scratch[1], GP32()
	f.p.compare(unordered, acc[0], acc[min(1, len(acc)-1)], found)
	for i := 2; i < len(acc); i += 2 {
		f.p.compare(unordered, acc[i], acc[i+1], nan)
		VORPS(nan, found, found)
	}
	VMOVMSKPS(found, mask)
	TESTL(mask, mask)
	JNZ(LabelRef(name + "_nan"))
	Label(name + "_mended")
	for i := 0; i < len(acc); i += 2 {
		f.out.pack(acc[i:min(i+2, len(acc))])
	}
	f.cold = append(f.cold, func() {
		Label(name + "_nan")
		for _, v := range acc {
			f.p.canonical(v, nan)
			if f.bfloat { // With its lower half clear, a NaN comes through rounding unchanged.
				VPANDN(nan, topHalf, nan)
				VPXOR(nan, v, v)
			}
		}
		JMP(LabelRef(name + "_mended"))
	})
}

// addSource returns a visitor that adds a source, times weight unless nil, to the accumulators, or starts them with it.
func (f *fold) addSource(first, scalar bool, weight VecPhysical) func(Mem, []VecPhysical) {
	return func(from Mem, pair []VecPhysical) {
		terms := scratch[:len(pair)]
		if first {
			terms = pair
		}
		f.in.load(from, terms, scalar)
		for i, term := range terms {
			if weight != nil {
				f.p.mul(weight, term, term)
			}
			if !first {
				f.p.add(term, pair[i], pair[i])
			}
		}
	}
}

// prefetching adds a prefetch of each cache line to a visitor. The half types need it to reach the speed of memory.
func prefetching(acc []VecPhysical, visit func(Mem, []VecPhysical)) func(Mem, []VecPhysical) {
	return func(from Mem, pair []VecPhysical) {
		if len(acc) > 1 && from.Disp%cacheLineBytes == 0 {
			PREFETCHT0(from.Offset(prefetchDistance))
		}
		visit(from, pair)
	}
}

func (f *fold) accumulate(name string, acc []VecPhysical, scalar, weighted bool) {
	cursor, nextFactor := GP64(), GP64()
	MOVQ(f.srcs, cursor)
	var weight VecPhysical
	if weighted {
		weight = factor
		MOVQ(f.factors, nextFactor)
	}
	source := func(first bool) {
		if weighted {
			f.broadcast(Mem{Base: nextFactor}, factor)
			ADDQ(U8(8), nextFactor)
		}
		f.pairs(cursor, f.in.size, acc, prefetching(acc, f.addSource(first, scalar, weight)))
		ADDQ(U8(sliceHeaderBytes), cursor)
		CMPQ(cursor, f.srcsEnd)
	}
	source(true)
	JE(LabelRef(name + "_summed"))
	Label(name + "_source")
	source(false)
	JNE(LabelRef(name + "_source"))
	Label(name + "_summed")
}

// twoBuffers takes the whole blocks of a two-rank allreduce, in loops with no inner loop and no choice to make.
func (f *fold) twoBuffers(end Register) {
	general := LabelRef("blocks")
	a, b, spare := GP64(), GP64(), GP64()
	for _, list := range [][2]Register{{f.srcs, f.srcsEnd}, {f.dsts, f.dstsEnd}} {
		LEAQ(Mem{Base: list[0], Disp: 2 * sliceHeaderBytes}, spare)
		CMPQ(spare, list[1])
		JNE(general)
	}
	for i, buffer := range []Register{a, b} {
		MOVQ(Mem{Base: f.srcs, Disp: i * sliceHeaderBytes}, buffer)
		CMPQ(buffer, Mem{Base: f.dsts, Disp: i * sliceHeaderBytes})
		JNE(general)
	}
	acc := vectors[:4]
	variant := func(name string, weightA, weightB, scale VecPhysical) {
		loop(name, f.index, end, len(acc)*f.p.lanes(), func() {
			f.pairsAt(a, f.in.size, acc, prefetching(acc, f.addSource(true, false, weightA)))
			f.pairsAt(b, f.in.size, acc, prefetching(acc, f.addSource(false, false, weightB)))
			for _, v := range acc {
				if scale != nil {
					f.p.mul(scale, v, v)
				}
			}
			f.pack(name, acc)
			for _, buffer := range []Register{a, b} {
				f.pairsAt(buffer, f.out.size, acc, func(to Mem, pair []VecPhysical) { f.out.store(pair, to, false) })
			}
		})
		JMP(general)
	}
	CMPQ(f.finish, U8(1))
	JG(general)
	JE(LabelRef("two_scaled"))
	TESTQ(f.factors, f.factors)
	JZ(LabelRef("two_plain"))
	f.broadcast(Mem{Base: f.factors}, factor)
	f.broadcast(Mem{Base: f.factors, Disp: 8}, secondFactor)
	variant("two_weighted", factor, secondFactor, nil)
	variant("two_plain", nil, nil, nil)
	variant("two_scaled", nil, nil, scale)
}
