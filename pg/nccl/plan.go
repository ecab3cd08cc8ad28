package nccl

import "github.com/lockstep-go/lockstep/pg"

// alignment is where pieces start in a slot. It is that of a fresh allocation, and a multiple of every width.
const alignment = 256

// A step is one slot's worth of tasks: what is copied in, what NCCL does there, and what is copied out.
type step struct {
	loads, stores []placement
	// pieces are the tasks, with offsets in the slot for device addresses.
	pieces []task
	used   int
}

// A placement pairs a caller's memory with its offset in the slot.
type placement struct {
	span
	offset int
}

// plan cuts large tasks, and packs small ones, into steps. NCCL schedules a group of collectives as a whole,
// so they are packed by sizes that all ranks share. An exchange differs by rank, and has steps to itself.
func (c *communicator) plan(tasks []task) []step {
	var steps []step
	open := false
	for _, t := range tasks {
		parts := max(len(t.ins), len(t.outs))
		if t.kind == exchange {
			parts, open = 2*c.size, false
		}
		most := c.slotBytes / parts / alignment * alignment
		for from := 0; from < t.size; from += most {
			size := min(most, t.size-from)
			if !open || steps[len(steps)-1].used+parts*size > c.slotBytes {
				steps = append(steps, step{})
			}
			s := &steps[len(steps)-1]
			s.add(t, from, size, c.rank)
			s.used += (parts*size + alignment - 1) / alignment * alignment
			open = t.kind != exchange
		}
	}
	return steps
}

// add places size bytes, at from, of each of t's parts. Collectives work in place in the slot.
func (s *step) add(t task, from, size, rank int) {
	firstIn, firstOut := 0, 0
	switch t.kind {
	case pg.KindAllGather:
		firstIn = rank
	case pg.KindReduceScatter:
		firstOut = rank
	case exchange:
		firstOut = len(t.ins)
	}
	place := func(parts []span, first int, copies *[]placement, wanted bool) []span {
		placed := make([]span, len(parts))
		for i, part := range parts {
			p := placement{part.clip(from, size), s.used + (first+i)*size}
			if placed[i] = (span{device: uintptr(p.offset), size: p.size}); wanted && p.size > 0 {
				*copies = append(*copies, p)
			}
		}
		return placed
	}
	isRoot := rank == t.root
	t.ins = place(t.ins, firstIn, &s.loads, t.kind != pg.KindBroadcast || isRoot)
	t.outs = place(t.outs, firstOut, &s.stores, (t.kind != pg.KindBroadcast || !isRoot) && (t.kind != pg.KindReduce || isRoot))
	t.size = size
	s.pieces = append(s.pieces, t)
}

// moveTo turns the pieces' offsets into addresses in a slot.
func (s *step) moveTo(slot uintptr) {
	for _, piece := range s.pieces {
		for _, parts := range [][]span{piece.ins, piece.outs} {
			for i := range parts {
				parts[i].device += slot
			}
		}
	}
}
