package pg

import "context"

// Barrier returns once all ranks have called it.
func (g *Group) Barrier(ctx context.Context) error { return g.Do(ctx, BarrierOp()) }

// Broadcast copies root's b into every rank's b. All ranks call it, and it owns b until it returns.
func (g *Group) Broadcast(ctx context.Context, b Buffer, root int) error {
	return g.Do(ctx, BroadcastOp(b, root))
}

// AllReduce combines all ranks' b, element by element, and leaves the same bits in each.
// All ranks call it, and it owns b until it returns.
func (g *Group) AllReduce(ctx context.Context, b Buffer, op ReduceOp) error {
	return g.Do(ctx, AllReduceOp(b, op))
}

// Reduce combines all ranks' b into root's, and leaves the others as they were.
// All ranks call it, and it owns b until it returns.
func (g *Group) Reduce(ctx context.Context, b Buffer, op ReduceOp, root int) error {
	return g.Do(ctx, ReduceToOp(b, op, root))
}

// AllGather fills out with every rank's in, in rank order. in may be this rank's part of out.
// All ranks call it, and it owns the buffers until it returns.
func (g *Group) AllGather(ctx context.Context, out, in Buffer) error {
	return g.Do(ctx, AllGatherOp(out, in))
}

// Gather fills root's out with every rank's in, in rank order. The other ranks may pass the zero Buffer as out.
// All ranks call it, and it owns the buffers until it returns.
func (g *Group) Gather(ctx context.Context, out, in Buffer, root int) error {
	return g.Do(ctx, GatherOp(out, in, root))
}

// Scatter cuts root's in into equal parts and fills each rank's out with its own. The other ranks may pass
// the zero Buffer as in. All ranks call it, and it owns the buffers until it returns.
func (g *Group) Scatter(ctx context.Context, out, in Buffer, root int) error {
	return g.Do(ctx, ScatterOp(out, in, root))
}

// ReduceScatter combines all ranks' in, cuts the result into equal parts and fills each rank's out with its own.
// out may be this rank's part of in. All ranks call it, and it owns the buffers until it returns.
func (g *Group) ReduceScatter(ctx context.Context, out, in Buffer, op ReduceOp) error {
	return g.Do(ctx, ReduceScatterOp(out, in, op))
}

// AllToAll sends the r-th part of in to rank r, and fills the r-th part of out from rank r. The splits give each
// part's number of elements; if all ranks pass nil for both, the parts are equal.
// All ranks call it, and it owns the buffers, which must not overlap, until it returns.
func (g *Group) AllToAll(ctx context.Context, out, in Buffer, outSplits, inSplits []int) error {
	return g.Do(ctx, AllToAllOp(out, in, outSplits, inSplits))
}

// SparseAllReduce replaces s, in new memory, with the Sum or Avg of all ranks' s: the union of their rows in
// ascending order, each once, even if it sums to zero. All ranks call it, and it owns s until it returns.
func (g *Group) SparseAllReduce(ctx context.Context, s *Sparse, op ReduceOp) error {
	return g.Do(ctx, SparseAllReduceOp(s, op))
}
