package checkpoint

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// maxSteps keeps sums of steps from overflowing.
const maxSteps = 1 << 50

// A restoration is saved state that is known to fit a binding.
type restoration struct {
	tensors map[string]tensor
	hooks   map[string]reducer.HookState // by model
}

// expected lists what saved state must hold.
func (b *binding) expected() (all []layout) {
	for _, t := range b.tensors {
		all = append(all, t.layout)
	}
	for _, m := range b.models {
		all = append(all, layout{name: m.name + hookSteps, dtype: pg.Int64})
	}
	return all
}

// requireAll refuses saved state that lacks one of wanted, or has it in another form.
func requireAll(wanted, saved []layout) error {
	byName := make(map[string]layout, len(saved))
	for _, l := range saved {
		byName[l.name] = l
	}
	for _, want := range wanted {
		switch got, found := byName[want.name]; {
		case !found:
			return errorf(ErrIncompatible, "it lacks %q", want.name)
		case got.dtype != want.dtype || !slices.Equal(got.shape, want.shape):
			return errorf(ErrIncompatible, "it has %q as %v, but this program has %v", want.name, got, want)
		}
	}
	return nil
}

// match also refuses saved state of which a part would be lost.
func (b *binding) match(saved []layout) error {
	wanted := b.expected()
	if err := requireAll(wanted, saved); err != nil {
		return err
	}
	known := make(map[string]bool, len(wanted))
	for _, l := range wanted {
		known[l.name] = true
	}
	for _, l := range saved {
		if _, _, ofHook := b.hookArray(l); !known[l.name] && !ofHook {
			return errorf(ErrIncompatible, "it has %.200q, for which this program has no place", l.name)
		}
	}
	return nil
}

// hookArray recognises a well-formed array of the hook of one of the models.
func (b *binding) hookArray(l layout) (model string, _ reducer.HookArray, ok bool) {
	for _, m := range b.models {
		if name, found := strings.CutPrefix(l.name, m.name+hookPart); found && len(l.shape) == 1 {
			return m.name, reducer.HookArray{Name: name}, true
		}
		name, found := strings.CutPrefix(l.name, m.name+byRankPart)
		if found && len(l.shape) == 2 && l.shape[0] > 0 && (l.dtype == pg.Float32 || l.dtype == pg.Float64) {
			return m.name, reducer.HookArray{Name: name, Ranks: l.shape[0]}, true
		}
	}
	return "", reducer.HookArray{}, false
}

func layoutsOf(all []stored) []layout {
	layouts := make([]layout, len(all))
	for i, s := range all {
		layouts[i] = s.layout
	}
	return layouts
}

// read checks a file against the binding, and only then allocates for its data. It changes nothing.
func (b *binding) read(r io.ReaderAt, all []stored) (restoration, error) {
	if err := b.match(layoutsOf(all)); err != nil {
		return restoration{}, err
	}
	tensors := make([]tensor, len(all))
	for i, s := range all {
		var err error
		if _, _, ofHook := b.hookArray(s.layout); ofHook { // nothing else vouches for its size
			err = s.verify(r)
		}
		if err == nil {
			tensors[i], err = s.read(r)
		}
		if err != nil {
			return restoration{}, err
		}
	}
	return b.accept(tensors)
}

// accept checks the values of tensors whose layouts match.
func (b *binding) accept(tensors []tensor) (restoration, error) {
	r := restoration{map[string]tensor{}, map[string]reducer.HookState{}}
	for _, t := range tensors {
		r.tensors[t.name] = t
		if model, a, ok := b.hookArray(t.layout); ok {
			a.Data = t.data
			r.hooks[model] = reducer.HookState{Arrays: append(r.hooks[model].Arrays, a)}
		}
	}
	for _, m := range b.models {
		for _, name := range []string{m.name + stepsPart, m.name + hookSteps} {
			if steps := r.count(name); steps < 0 || steps > maxSteps {
				return restoration{}, errorf(ErrDamaged, "%q is %d", name, steps)
			}
		}
		r.hooks[m.name] = reducer.HookState{Step: int(r.count(m.name + hookSteps)), Arrays: r.hooks[m.name].Arrays}
	}
	if b.sampler != nil {
		var p position
		r.copyTo(p.tensors())
		trial := *b.sampler
		if err := p.seek(&trial); err != nil {
			return restoration{}, errorf(ErrIncompatible, "%v", err)
		}
	}
	return r, nil
}

func (r restoration) count(name string) int64 {
	counts, _ := pg.View[int64](r.tensors[name].data) // match has seen to its type
	return counts[0]
}

func (r restoration) copyTo(tensors []tensor) {
	for _, t := range tensors {
		copy(t.data.Bytes(), r.tensors[t.name].data.Bytes())
	}
}

// restore gives all ranks what fetch returns on root. If fetch fails, it fails on all and changes nothing.
func (b *binding) restore(ctx context.Context, root int, fetch func(pulse) (restoration, error)) error {
	var r restoration
	err := onRoot(ctx, b.group, root, func(p pulse) (err error) {
		if r, err = fetch(p); err == nil {
			r.copyTo(b.tensors)
		}
		return err
	})
	if err == nil {
		err = b.broadcast(ctx, root)
	}
	if err != nil {
		return err
	}
	for _, m := range b.models {
		m.Restored()
		if err := m.Reducer.RestoreHookState(ctx, r.hooks[m.name], root); err != nil {
			return fmt.Errorf("the model %q: %w", m.name, err)
		}
	}
	if b.sampler == nil {
		return nil
	}
	return b.position.seek(b.sampler)
}

// broadcast makes a call for each tensor, since they may overlap, as those of models that share a parameter do.
func (b *binding) broadcast(ctx context.Context, root int) error {
	return inTurn(b.group, "restored state", func(g *pg.Group) error {
		for _, t := range b.tensors {
			if err := g.Broadcast(ctx, t.data, root); err != nil {
				return err
			}
		}
		return nil
	})
}

// load restores from a file that rank 0 sees.
func (b *binding) load(ctx context.Context, path string) error {
	return b.restore(ctx, 0, func(p pulse) (r restoration, _ error) {
		err := readFile(path, p, func(file pacedFile, all []stored) (err error) {
			r, err = b.read(file, all)
			return err
		})
		return r, err
	})
}
