// Command thin writes package thin's AVX-512 assembly.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	. "github.com/mmcloughlin/avo/reg"
)

const (
	lanes       = 16
	vectorBytes = 4 * lanes
	tileRows    = 4
	tileVectors = 4
	rowBytes    = tileVectors * vectorBytes // of a block
)

func main() {
	multiplyTile()
	copyRows()
	transposeSquare()
	Generate()
}

func function(name, signature, doc string) {
	TEXT(name, NOSPLIT, signature)
	Pragma("noescape")
	Doc(name + " " + doc)
}

func argument(name string) Register { return Load(Param(name), GP64()) }

// strided is a matrix in memory, whose stride is given in elements.
type strided struct{ start, strideBytes Register }

func matrix(name string) strided {
	m := strided{argument(name), argument(name + "Stride")}
	SHLQ(U8(2), m.strideBytes)
	return m
}

// each visits the first vectors of the first rows.
func (m strided) each(rows, vectors int, visit func(row, vector int, at Mem)) {
	cursor := GP64()
	MOVQ(m.start, cursor)
	for row := range rows {
		for vector := range vectors {
			visit(row, vector, Mem{Base: cursor, Disp: vector * vectorBytes})
		}
		ADDQ(m.strideBytes, cursor)
	}
}

func multiplyTile() {
	function("multiplyTile", "func(c *float32, cStride int, a, b *float32, depth int, add bool, ahead *float32, pace int)",
		"sets or adds to 4 by 64 of c the product of 4 rows of block a and depth rows of block b. For each it prefetches pace bytes more from ahead.")
	c, a, b, depth := matrix("c"), argument("a"), argument("b"), argument("depth")
	var sums [tileRows][tileVectors]VecVirtual
	for row := range sums {
		for vector := range sums[row] {
			sum := ZMM()
			VPXORD(sum, sum, sum)
			sums[row][vector] = sum
		}
	}
	ahead, pace := argument("ahead"), argument("pace")

	Label("depth")
	var right [tileVectors]VecVirtual
	for vector := range right {
		right[vector] = ZMM()
		VMOVUPS(Mem{Base: b, Disp: vector * vectorBytes}, right[vector])
	}
	for row := range sums {
		left := ZMM()
		VBROADCASTSS(Mem{Base: a, Disp: row * rowBytes}, left)
		for vector, sum := range sums[row] {
			VFMADD231PS(right[vector], left, sum)
		}
	}
	PREFETCHT1(Mem{Base: ahead})
	ADDQ(pace, ahead)
	ADDQ(U8(4), a)
	ADDQ(U32(rowBytes), b)
	DECQ(depth)
	JNZ(LabelRef("depth"))

	add := argument("add")
	TESTQ(add, add)
	JZ(LabelRef("store"))
	c.each(tileRows, tileVectors, func(row, vector int, at Mem) { VADDPS(at, sums[row][vector], sums[row][vector]) })
	Label("store")
	c.each(tileRows, tileVectors, func(row, vector int, at Mem) { VMOVUPS(sums[row][vector], at) })
	VZEROUPPER()
	RET()
}

func copyRows() {
	function("copyRows", "func(dst, src *float32, srcStride, rows int)", "copies 64 elements of each row of src to a block.")
	dst, src, rows := argument("dst"), matrix("src"), argument("rows")
	Label("row")
	for vector := range tileVectors {
		v := ZMM()
		VMOVUPS(Mem{Base: src.start, Disp: vector * vectorBytes}, v)
		VMOVUPS(v, Mem{Base: dst, Disp: vector * vectorBytes})
	}
	ADDQ(src.strideBytes, src.start)
	ADDQ(U32(rowBytes), dst)
	DECQ(rows)
	JNZ(LabelRef("row"))
	VZEROUPPER()
	RET()
}

// transposeSquare interleaves the upper rows with the lower ones four times, each of which rotates the bits of an
// element's index by one.
func transposeSquare() {
	interleaving := GLOBL("interleaving", RODATA|NOPTR)
	for i := range 2 * lanes {
		DATA(4*i, U32(i/2+i%2*lanes))
	}
	function("transposeSquare", "func(dst, src *float32, srcStride int)", "copies 16 by 16 of src, transposed, into a block.")
	first, second := ZMM(), ZMM()
	VMOVUPS(interleaving, first)
	VMOVUPS(interleaving.Offset(vectorBytes), second)
	var rows [lanes]VecVirtual
	matrix("src").each(lanes, 1, func(row, _ int, at Mem) {
		rows[row] = ZMM()
		VMOVUPS(at, rows[row])
	})
	for range 4 {
		before := rows
		for i, upper := range before[:lanes/2] {
			rows[2*i], rows[2*i+1] = ZMM(), upper
			VMOVAPS(upper, rows[2*i])
			VPERMT2PS(before[i+lanes/2], first, rows[2*i])
			VPERMT2PS(before[i+lanes/2], second, rows[2*i+1])
		}
	}
	dst := argument("dst")
	for i, row := range rows {
		VMOVUPS(row, Mem{Base: dst, Disp: i * rowBytes})
	}
	VZEROUPPER()
	RET()
}
