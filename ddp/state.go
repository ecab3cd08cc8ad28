package ddp

import (
	"context"

	"github.com/lockstep-go/lockstep/pg"
)

// An array is one named part of a model's state. Its data is live: writing to it changes the model.
type array struct {
	name  string
	shape []int
	data  pg.Buffer
}

// state lists all that the replicas have in common, in the same order on each: the parameters as given to New,
// BatchNorm's statistics, the solver's state and the number of steps taken. The hook's state is not in it, since it
// differs by rank and its arrays appear as the hook asks for them: the reducer's HookState methods move that.
func (m *Model) state() ([]array, error) {
	var state []array
	for _, p := range m.params {
		weights, err := p.weights()
		if err != nil {
			return nil, err
		}
		state = append(state, array{p.name, p.shape, weights})
	}
	state = append(state, m.norms.statistics...)
	arrays, err := m.solverState()
	if err != nil {
		return nil, err
	}
	for _, a := range arrays {
		state = append(state, array{"solver." + a.Name, a.Shape, a.Data})
	}
	return append(state, array{name: "ddp.steps", data: pg.Of(m.steps[:])}), nil
}

// broadcastState gives every rank root's state. A failure aborts the group.
func (m *Model) broadcastState(ctx context.Context, root int) error {
	state, err := m.state()
	if err != nil {
		m.group.Abort(err)
		return err
	}
	defer m.norms.settle()
	return m.broadcast(ctx, "model state", state, root)
}

func (m *Model) broadcast(ctx context.Context, label string, arrays []array, root int) error {
	if m.group.Size() == 1 {
		return nil
	}
	// Parameters may share a tensor, but the buffers of one call may not overlap.
	ops, listed := make([]pg.Op, 0, len(arrays)), make(map[uintptr]bool)
	for _, a := range arrays {
		if !listed[a.data.Address()] {
			listed[a.data.Address()] = true
			ops = append(ops, pg.BroadcastOp(a.data, root))
		}
	}
	err := m.inTurn(label, func(g *pg.Group) error { return g.Do(ctx, ops...) })
	if err != nil {
		m.group.Abort(err)
	}
	return err
}
