package reducer

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep-go/lockstep/internal/hookstate"
	"github.com/lockstep-go/lockstep/internal/kernel"
	"github.com/lockstep-go/lockstep/pg"
)

// HookState is a copy of what a hook keeps from step to step.
type HookState struct {
	// Step is the next hooks.Bucket.Step.
	Step int
	// Arrays are in order of name.
	Arrays []HookArray
}

// A HookArray is one named part of a HookState.
type HookArray struct {
	Name string
	// Ranks is 0 if the array is common to all ranks. Otherwise Data holds that many ranks' arrays, one after another.
	Ranks int
	Data  pg.Buffer
}

// HookState returns a copy of this rank's hook state, as of a run on one rank. It is local, and works between passes
// even after a failure, so that a survivor can hand it to RestoreHookState in a new group.
func (r *Reducer) HookState() HookState {
	state := HookState{Step: r.hookSteps}
	arrays := r.hook.Arrays()
	for _, name := range slices.Sorted(maps.Keys(arrays)) {
		live := arrays[name]
		copied := HookArray{Name: name}
		copied.Data, _ = pg.NewBuffer(live.Data.DType(), live.Data.Len()) // as live was made
		copy(copied.Data.Bytes(), live.Data.Bytes())
		if live.PerRank {
			copied.Ranks = 1
		}
		state.Arrays = append(state.Arrays, copied)
	}
	return state
}

// GatherHookState returns all ranks' hook state on root, for a checkpoint, and the zero value elsewhere.
// All ranks call it, between steps.
func (r *Reducer) GatherHookState(ctx context.Context, root int) (HookState, error) {
	if err := r.idleWithRoot(ctx, root); err != nil {
		return HookState{}, err
	}
	state := r.HookState()
	turn := r.reserve("gather hook state")
	defer turn.Release()
	for i := range state.Arrays {
		a := &state.Arrays[i]
		if a.Ranks == 0 {
			continue
		}
		var all pg.Buffer
		var err error
		if r.group.Rank() == root {
			all, err = pg.NewBuffer(a.Data.DType(), a.Data.Len()*r.group.Size())
		}
		if err == nil {
			err = turn.Group().Gather(ctx, all, a.Data, root)
		}
		if err != nil {
			return HookState{}, r.fail(fmt.Errorf("reducer: gathering the hook's state %q: %w", a.Name, err))
		}
		a.Ranks, a.Data = r.group.Size(), all
	}
	if r.group.Rank() != root {
		return HookState{}, nil
	}
	return state, nil
}

func (r *Reducer) idleWithRoot(ctx context.Context, root int) error {
	if root < 0 || root >= r.group.Size() {
		return invalidf("there is no rank %d in a group of %d", root, r.group.Size())
	}
	return r.idle(ctx)
}

// manifest is what the other ranks must know of a state to receive it.
type manifest struct {
	Refusal string
	Step    int
	Arrays  []entry
}

type entry struct {
	Name       []byte // any bytes, which a JSON string cannot carry
	DType      pg.DType
	Len, Ranks int
}

func manifestOf(state HookState) manifest {
	if state.Step < 0 {
		return manifest{Refusal: fmt.Sprintf("its step is %d", state.Step)}
	}
	m := manifest{Step: state.Step}
	for _, a := range state.Arrays {
		t, parts := a.Data.DType(), max(a.Ranks, 1)
		averageable := a.Ranks == 0 || a.Ranks > 0 && (t == pg.Float32 || t == pg.Float64)
		if t.Size() == 0 || !averageable || a.Data.Len()%parts != 0 || len(a.Data.Bytes()) != a.Data.Size() {
			return manifest{Refusal: fmt.Sprintf("%q is %v with Ranks %d", a.Name, a.Data, a.Ranks)}
		}
		m.Arrays = append(m.Arrays, entry{[]byte(a.Name), t, a.Data.Len() / parts, a.Ranks})
	}
	return m
}

// RestoreHookState replaces the hook's state on all ranks by root's argument, which it copies; the others' is ignored.
// On as many ranks as saved it, each gets its own arrays back, and otherwise their mean. For error feedback that loses
// nothing, as only the mean reaches the gradient. All ranks call it, between steps. A malformed state changes nothing.
func (r *Reducer) RestoreHookState(ctx context.Context, state HookState, root int) error {
	if err := r.idleWithRoot(ctx, root); err != nil {
		return err
	}
	turn := r.reserve("restore hook state")
	defer turn.Release()
	m, err := shareManifest(ctx, turn.Group(), manifestOf(state), root)
	if err != nil {
		return r.fail(err)
	}
	if m.Refusal != "" {
		return invalidf("rank %d's hook state is malformed: %s", root, m.Refusal)
	}
	arrays := map[string]hookstate.Array{}
	for i, e := range m.Arrays {
		var saved pg.Buffer
		if r.group.Rank() == root {
			saved = state.Arrays[i].Data
		}
		own, err := e.distribute(ctx, turn.Group(), saved, root)
		if err != nil {
			return r.fail(fmt.Errorf("reducer: restoring the hook's state %q: %w", e.Name, err))
		}
		arrays[string(e.Name)] = hookstate.Array{Data: own, PerRank: e.Ranks > 0}
	}
	r.hook.Replace(arrays)
	r.hook.SetAverageDue(false)
	r.hookSteps = m.Step
	return nil
}

func shareManifest(ctx context.Context, g *pg.Group, own manifest, root int) (m manifest, _ error) {
	text, err := json.Marshal(own)
	if err != nil {
		return m, err
	}
	length := []int{len(text)}
	if err := g.Broadcast(ctx, pg.Of(length), root); err != nil {
		return m, err
	}
	if g.Rank() != root {
		text = make([]byte, length[0])
	}
	if err := g.Broadcast(ctx, pg.Of(text), root); err != nil {
		return m, err
	}
	err = json.Unmarshal(text, &m)
	return m, err
}

// distribute returns this rank's array, made from what root has saved.
func (e entry) distribute(ctx context.Context, g *pg.Group, saved pg.Buffer, root int) (pg.Buffer, error) {
	own, err := pg.NewBuffer(e.DType, e.Len)
	switch {
	case err != nil || e.Len == 0:
		return own, err
	case e.Ranks == g.Size():
		return own, g.Scatter(ctx, own, saved, root)
	case g.Rank() != root:
	case e.Ranks == 0:
		copy(own.Bytes(), saved.Bytes())
	default:
		byRank := slices.Collect(slices.Chunk(saved.Bytes(), own.Size()))
		kernel.Reduce(kernel.Type(e.DType), kernel.Avg, [][]byte{own.Bytes()}, byRank, nil)
	}
	return own, g.Broadcast(ctx, own, root)
}
