package ddp

import (
	"context"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/batchnorm"
	"github.com/lockstep-go/lockstep/ddp/internal/loan"
	"github.com/lockstep-go/lockstep/ddp/internal/replay"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// norms keeps a model's BatchNorm layers in step across the ranks.
type norms struct {
	model      *Model
	ops        []*gorgonia.BatchNormOp // in the order of their creation
	statistics []array
	synced     bool // the layers communicate within each pass

	before   []byte // the statistics when the step began
	stepOpen bool

	// Of the pass in progress.
	ctx      context.Context
	batch    batchnorm.Batch
	gathered []float64
}

func (n *norms) attach(m *Model) {
	n.model = m
	var nodes gorgonia.Nodes
	if m.graph == nil {
		nodes = m.params[0].node.Graph().AllNodes()
	} else {
		m.graph.program.Walk(func(node *gorgonia.Node, _ []int) { nodes = append(nodes, node) })
	}
	n.ops = loan.NormsOf(nodes)
	for i, op := range n.ops {
		layer := batchnorm.NewLayer(op)
		n.add(fmt.Sprintf("batchnorm%d.running_mean", i), layer.Mean)
		n.add(fmt.Sprintf("batchnorm%d.running_var", i), layer.Variance)
	}
	if n.synced = m.config.SyncBatchNorm && len(n.ops) > 0; !n.synced {
		return
	}
	synced := make(map[*gorgonia.Node]replay.Func)
	for _, e := range m.graph.script {
		switch {
		case e.backward:
			synced[e.node] = func(in []gorgonia.Value) (gorgonia.Value, error) { return e.layer.Backward(n, n.batch, in[0], in[1]) }
		case e.layer != nil:
			synced[e.node] = func(in []gorgonia.Value) (gorgonia.Value, error) { return e.layer.Forward(n, n.batch, in[0]) }
		}
	}
	m.graph.program.Replace(synced)
}

func (n *norms) add(name string, t *tensor.Dense) {
	data, _ := borrow(t) // G.BatchNorm made it, dense and of a float type
	n.statistics = append(n.statistics, array{name, t.Shape().Clone(), data})
}

func (n *norms) check(b batch) error {
	switch {
	case b.rows < 0:
		return invalidf("SetBatchRows was given %d", b.rows)
	case b.padded && len(n.statistics) > 0 && !n.synced:
		return invalidf("gorgonia's BatchNorm cannot leave padding out of its statistics; SetBatchRows needs Config.SyncBatchNorm")
	}
	return nil
}

func (n *norms) begin(ctx context.Context, b batch) {
	n.ctx, n.batch = ctx, batchnorm.Batch{Rows: -1, Weight: 1}
	if b.padded {
		n.batch.Rows = b.rows
	}
	if b.weighted {
		n.batch.Weight = b.weight
	}
	if !n.stepOpen && !n.model.config.Dynamic {
		n.mark()
	}
	n.stepOpen = true
}

func (n *norms) mark() {
	n.before = n.before[:0]
	for _, a := range n.statistics {
		n.before = append(n.before, a.data.Bytes()...)
	}
}

// settle follows a broadcast or a restoration of the statistics. A Dynamic model must note them here: its next pass
// begins only after the caller's machine has changed them.
func (n *norms) settle() {
	if n.model.config.Dynamic {
		n.mark()
	}
}

// undo takes back what a step that is not taken did to the statistics, which a NaN would spoil for good.
func (n *norms) undo() {
	if !n.stepOpen {
		return
	}
	n.stepOpen = false
	rest := n.before
	for _, a := range n.statistics {
		rest = rest[copy(a.data.Bytes(), rest):]
	}
}

// conclude ends a step with the same statistics on all ranks, so that evaluation need not communicate.
func (n *norms) conclude(ctx context.Context, result reducer.Result) error {
	if result.Skipped {
		n.undo()
	}
	n.stepOpen = false
	if n.synced || len(n.statistics) == 0 {
		return nil
	}
	defer n.settle()
	return n.model.broadcast(ctx, "BatchNorm statistics", n.statistics, result.Active[0])
}

// mirror makes a pass's collectives on a rank that has joined.
func (n *norms) mirror(ctx context.Context, pass *reducer.Pass) (err error) {
	n.ctx = ctx
	if n.synced {
		for _, e := range n.model.graph.script {
			switch {
			case e.layer == nil:
				err = pass.Ready(e.param)
			case e.backward:
				err = e.layer.MirrorBackward(n)
			default:
				err = e.layer.MirrorForward(n)
			}
			if err != nil {
				return err
			}
		}
	}
	result, err := pass.Finish()
	if err != nil || !pass.Syncs() {
		return err
	}
	n.model.unused = result.Unused
	return n.conclude(ctx, result)
}

// Gather implements batchnorm.Ranks.
func (n *norms) Gather(values []float64) ([]float64, error) {
	size := len(values) * n.model.group.Size()
	n.gathered = slices.Grow(n.gathered[:0], size)[:size]
	return n.gathered, n.model.inTurn("SyncBatchNorm forward", func(g *pg.Group) error {
		return g.AllGather(n.ctx, pg.Of(n.gathered), pg.Of(values))
	})
}

// Sum implements batchnorm.Ranks.
func (n *norms) Sum(values []float64) error {
	return n.model.inTurn("SyncBatchNorm backward", func(g *pg.Group) error {
		return g.AllReduce(n.ctx, pg.Of(values), pg.Sum)
	})
}
