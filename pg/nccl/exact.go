package nccl

import (
	"github.com/lockstep-go/lockstep/internal/kernel"
	"github.com/lockstep-go/lockstep/pg"
)

// inexactOnGPU reports whether NCCL's result breaks a promise of pg.ReduceOp: it rounds halves, and their factor,
// at every step, and its minimum and maximum pass over NaN.
func inexactOnGPU(op pg.Op) bool {
	t := op.In.DType()
	return op.Reduce != 0 && isHalf(t) || (op.Reduce == pg.Min || op.Reduce == pg.Max) && (t == pg.Float32 || t == pg.Float64)
}

// reduceOnHost has NCCL bring each rank its share of all the inputs, reduces that as the Go backends do, and has NCCL
// deliver the results. As many bytes cross the network as in a ring, where widening halves would double them.
func (c *communicator) reduceOnHost(op pg.Op, factors []float64) error {
	t, in, out := op.In.DType(), spanOf(op.In), spanOf(op.Out)
	share := (op.In.Len() + c.size - 1) / c.size * t.Size()
	if share == 0 {
		return nil
	}
	if len(c.scratch) < c.size*share {
		aligned, err := pg.NewBuffer(t, c.size*share/t.Size())
		if err != nil {
			return err
		}
		c.scratch = aligned.Bytes()
	}
	shares := in.cut(c.size, share)
	own := shares[c.rank].size
	arrivals := hostSpan(c.scratch).cut(c.size, own)
	if err := c.perform(true, newExchange(shares, arrivals)); err != nil {
		return err
	}
	if own > 0 {
		sources := make([][]byte, c.size)
		for rank := range sources {
			sources[rank] = arrivals[rank].host
		}
		kernel.Reduce(kernel.Type(t), kernel.Op(op.Reduce), sources[:1], sources, factors)
	}

	reduced, results := arrivals[0], out.cut(c.size, share)
	switch {
	case op.Kind == pg.KindAllReduce:
		return c.perform(true, task{kind: pg.KindAllGather, ins: []span{reduced}, outs: results, size: share, arithmetic: asBytes()})
	case op.Kind == pg.KindReduceScatter:
		return c.perform(true, newExchange(reduced.only(c.rank, c.size), out.only(c.rank, c.size)))
	case op.Peer != c.rank:
		clear(results)
	}
	return c.perform(true, newExchange(reduced.only(op.Peer, c.size), results))
}
