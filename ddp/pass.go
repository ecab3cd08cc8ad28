package ddp

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/ddp/internal/replay"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// A passKind is named after the method that runs such a pass.
type passKind string

const (
	synchronising passKind = "RunAll"
	accumulating  passKind = "Accumulate"
)

// A batch is what the caller has said of one pass.
type batch struct {
	weight           float64
	rows             int
	weighted, padded bool
}

// RunAll is Run without a context; the group's timeout still applies.
func (m *Model) RunAll() error { return m.Run(context.Background()) }

// Run runs the forward and the backward pass, adds to each parameter's gradient, and returns when all gradients
// are averaged over the ranks. All ranks call it, unless they are in Join. The end of ctx aborts the group.
// As with gorgonia's tape machine, calling it again before Reset does nothing.
func (m *Model) Run(ctx context.Context) error { return m.run(ctx, synchronising) }

// Accumulate is RunAll without the averaging: the gradients add up on this rank, and the next RunAll averages
// their sum. It is local, except under SyncBatchNorm and when local SGD is due to average the weights.
// Call Reset after it, but not the solver.
func (m *Model) Accumulate() error { return m.run(context.Background(), accumulating) }

// Reset readies the model for its next pass. It leaves the gradients alone: solvers zero them.
func (m *Model) Reset() { m.ran = "" }

// SetBatchWeight says that the next pass's loss is a mean over that many samples, which may be none. The step then
// gives the gradient of the mean over the samples of all its passes and ranks, however unequal their batches are.
// It holds for one pass. Either all passes of a step, on all ranks, have a weight, or none has.
func (m *Model) SetBatchWeight(samples float64) { m.next.weight, m.next.weighted = samples, true }

// SetBatchRows says that only the first rows of the next pass's batch are real, so that SyncBatchNorm leaves the
// padding out of its statistics. The loss must leave it out too. It holds for one pass.
func (m *Model) SetBatchRows(rows int) { m.next.rows, m.next.padded = rows, true }

// Evaluate runs the forward pass alone, without Dropout and with BatchNorm's running statistics. It is local,
// changes neither those statistics nor the gradients, and needs no Reset.
func (m *Model) Evaluate() (err error) {
	defer recoverAs(&err, "evaluating")
	if err := m.checkStatic("Evaluate"); err != nil {
		return err
	}
	if err := m.graph.setTraining(false); err != nil {
		return err
	}
	if err := m.graph.program.Forward(); err != nil {
		return fmt.Errorf("ddp: %w", err)
	}
	return nil
}

func (m *Model) checkOpen() error {
	if m.closed {
		return invalidf("the model is closed")
	}
	return nil
}

func (m *Model) checkStatic(method string) error {
	if m.graph == nil {
		return invalidf("a Dynamic model has no graph for %s to run; run one yourself, and give it to Reduce", method)
	}
	return m.checkOpen()
}

func (m *Model) run(ctx context.Context, kind passKind) error {
	if m.ran == kind && !m.closed {
		return nil
	}
	if err := m.readyToRun(kind); err != nil {
		return m.refuse(kind, err)
	}
	m.copyScalarsIn()
	err := m.pass(ctx, kind, func(pass *reducer.Pass) error {
		return m.graph.program.Train(ctx, replay.Pass{Gradients: m.gradients, Backward: m.recorder.Backward, Ready: pass.Ready})
	})
	m.copyScalarsOut()
	m.graph.program.Remember(m.gradients)
	for _, p := range m.trained {
		p.showThroughDeriv()
	}
	if err == nil {
		m.ran = kind
	}
	return err
}

func (m *Model) readyToRun(kind passKind) (err error) {
	defer recoverAs(&err, "starting a pass")
	if err := m.checkStatic(string(kind)); err != nil {
		return err
	}
	if m.ran != "" {
		return invalidf("%s came after %s without a Reset between them", kind, m.ran)
	}
	if err := m.graph.program.CheckInputs(); err != nil {
		return invalidf("%v", err)
	}
	if err := m.norms.check(m.next); err != nil {
		return err
	}
	for _, p := range m.trained {
		p.bind(p.node)
	}
	return m.graph.setTraining(true)
}

// refuse returns the error of a pass that never began, and tells any ranks that would wait for it.
func (m *Model) refuse(kind passKind, err error) error {
	m.next = batch{}
	if m.group.Size() > 1 && !m.closed && (kind == synchronising || m.norms.synced) {
		m.group.Abort(err)
		m.recorder.Fail(err)
	}
	return err
}

// pass takes one pass through the reducer. compute adds to the gradients, and reports each when it is ready.
func (m *Model) pass(ctx context.Context, kind passKind, compute func(*reducer.Pass) error) error {
	b := m.next
	m.next = batch{}
	pass, err := m.reducer.Begin(ctx, reducer.Batch{Accumulate: kind == accumulating, Weighted: b.weighted, Weight: b.weight})
	if errors.Is(err, pg.ErrInvalid) {
		return m.refuse(kind, err)
	}
	if err != nil {
		return m.stepFailed(adviseJoin(err))
	}
	defer pass.Abandon(errors.New("its goroutine ended during a pass"))
	m.norms.begin(ctx, b)
	if err := compute(pass); err != nil {
		err = fmt.Errorf("ddp: %w", err)
		pass.Abandon(err)
		return err
	}
	result, err := pass.Finish()
	if err != nil || kind == accumulating {
		return m.stepFailed(adviseJoin(err))
	}
	m.unused, m.stopping, m.othersJoined = result.Unused, result.Stop, len(result.Active) < m.group.Size()
	if result.Rebuilt {
		m.findGradients()
	}
	if err := m.norms.conclude(ctx, result); err != nil {
		m.recorder.Fail(err)
		return err
	}
	if result.Skipped {
		return ErrSkipped
	}
	m.steps[0]++
	return nil
}

// stepFailed undoes what a dropped step has changed, and adds what the reducer cannot know to its error, if any.
func (m *Model) stepFailed(err error) error {
	switch {
	case errors.Is(err, ErrUneven):
		m.norms.undo()
	case errors.Is(err, ErrDrift) && m.staleHint:
		return fmt.Errorf("%w; if the solver has momentum, Join left that unequal: set Config.Solver", err)
	}
	return err
}

// adviseJoin names the commonest reason why a step finds another rank gone, or in another call.
func adviseJoin(err error) error {
	if _, ofCalls := errors.AsType[*pg.Error](err); ofCalls && (errors.Is(err, pg.ErrPeerLost) || errors.Is(err, pg.ErrMismatch)) {
		return fmt.Errorf("%w; if the ranks' numbers of batches differ, each must call Join after its last, "+
			"and a rank that evaluates alone must use Evaluate", err)
	}
	return err
}

// findGradients follows a rebuild of the buckets. Only dynamic models have those, and no tensor of theirs lies in a bucket.
func (m *Model) findGradients() {
	for i := range m.gradients {
		m.gradients[i] = m.reducer.Grad(i).Bytes()
	}
}

// copyScalarsIn brings the buckets up to date with the gradients that are not views of them.
func (m *Model) copyScalarsIn() {
	for i, p := range m.trained {
		if p.view == nil {
			copy(m.gradients[i], p.gradBytes())
		}
	}
}

func (m *Model) copyScalarsOut() {
	for i, p := range m.trained {
		if p.view == nil {
			copy(p.gradBytes(), m.gradients[i])
		}
	}
}
