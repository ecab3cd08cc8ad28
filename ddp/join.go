package ddp

import (
	"context"

	"github.com/lockstep-go/lockstep/reducer"
)

// Join says that this rank is out of data. It serves the steps of the others, with gradients of zero, until all have
// called it. Then every rank has the weights and BatchNorm statistics of the one that finished last, and the state of
// its Config.Solver. A solver with momentum that is not given there stays unequal, and training on ends in ErrDrift.
//
// Gradients that this rank has accumulated go into the next step that any rank takes. A collective that the others make
// outside this model, while a rank is in Join, fails with pg.ErrMismatch. Join includes a Reset.
func (m *Model) Join(ctx context.Context) error {
	if err := m.checkOpen(); err != nil {
		return err
	}
	m.ran, m.next, m.othersJoined = "", batch{}, false
	if m.graph != nil {
		m.copyScalarsIn()
		defer m.copyScalarsOut()
	}
	joined, err := m.reducer.Join(ctx, func(pass *reducer.Pass) error { return m.norms.mirror(ctx, pass) })
	m.findGradients()
	if err != nil {
		return m.stepFailed(err)
	}
	m.stopping, m.staleHint, m.norms.stepOpen = joined.Stop, m.config.Solver == nil, false
	if err := m.broadcastState(ctx, joined.Last); err != nil {
		m.recorder.Fail(err)
		return err
	}
	return nil
}

// AverageWeights replaces the weights by their mean over the ranks, as hooks.LocalSGD needs before evaluating or saving.
// Under other hooks they are equal, and it does nothing. All ranks call it between steps, unless they are in Join.
func (m *Model) AverageWeights(ctx context.Context) error {
	if err := m.checkOpen(); err != nil {
		return err
	}
	return m.reducer.AverageWeights(ctx)
}
