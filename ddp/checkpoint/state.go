package checkpoint

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/loan"
	"github.com/lockstep-go/lockstep/ddp/sampler"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/reducer"
)

// State says what is saved, and what a checkpoint is restored into. It is alike on all ranks; any field may be left out.
type State struct {
	// Model stands for its weights, BatchNorm statistics, hook state and number of steps, and for the state of its
	// ddp.Config.Solver. A solver that the model was not given is not saved.
	Model *ddp.Model
	// Models are further models by name, such as the two of a GAN. Model has the name "model".
	// A name has no slash, and is neither "sampler" nor "values".
	Models map[string]*ddp.Model
	// Sampler stands for its position.
	Sampler *sampler.Sampler
	// Values are the caller's own, such as pg.Of(bestAccuracy[:]). They are read and written in place.
	// One rank's are saved, and all ranks get those back.
	Values map[string]pg.Buffer
}

// The parts of tensors' names, which belong to the format.
const (
	mainModel   = "model"
	samplerPart = "sampler"
	valuesPart  = "values"
	weightsPart = "/weights/"
	normsPart   = "/batchnorm/"
	solverPart  = "/solver/"
	hookPart    = "/hook/"
	byRankPart  = "/hook_by_rank/"
	stepsPart   = "/steps"
	hookSteps   = "/hook_steps"
)

type namedModel struct {
	name  string
	model *ddp.Model
	loan.Model
}

// models borrows the models, in order of name.
func (s State) models(g *pg.Group) ([]namedModel, error) {
	var all []namedModel
	if s.Model != nil {
		all = append(all, namedModel{name: mainModel, model: s.Model})
	}
	for name, m := range s.Models {
		all = append(all, namedModel{name: name, model: m})
	}
	slices.SortFunc(all, func(a, b namedModel) int { return strings.Compare(a.name, b.name) })
	for i := range all {
		m := &all[i]
		if m.model == nil {
			return nil, invalidf("the model %q is nil", m.name)
		}
		var err error
		switch m.Model, err = loan.From(m.model); {
		case err != nil:
			return nil, fmt.Errorf("the model %q: %w", m.name, err)
		case m.name == "" || m.name == samplerPart || m.name == valuesPart || strings.Contains(m.name, "/"):
			return nil, invalidf("a model cannot be named %q", m.name)
		case i > 0 && all[i-1].name == m.name:
			return nil, invalidf("two models are named %q", m.name)
		case m.Group != g:
			return nil, invalidf("the model %q is on another group", m.name)
		}
	}
	return all, nil
}

func stepsOf(models []namedModel) (sum int64) {
	for _, m := range models {
		sum += m.Steps[0]
	}
	return sum
}

// A binding is a State as tensors, for the length of one call.
type binding struct {
	group   *pg.Group
	models  []namedModel
	sampler *sampler.Sampler
	// tensors are all but the hooks', which appear as a hook asks for them. Writing to them changes the State,
	// except for the sampler's, which lie in position.
	tensors  []tensor
	position position
}

// A position is a sampler.Position in the format's types.
type position struct {
	counts [3]int64
	seed   [1]uint64
}

func (p *position) tensors() []tensor {
	return []tensor{
		newTensor(samplerPart+"/epoch", pg.Of(p.counts[0:1])), newTensor(samplerPart+"/offset", pg.Of(p.counts[1:2])),
		newTensor(samplerPart+"/samples", pg.Of(p.counts[2:3])), newTensor(samplerPart+"/seed", pg.Of(p.seed[:])),
	}
}

func (p *position) seek(s *sampler.Sampler) error {
	return s.Seek(sampler.Position{Epoch: int(p.counts[0]), Offset: int(p.counts[1]), Samples: int(p.counts[2]), Seed: p.seed[0]})
}

// bindAll is bind on all ranks: it fails on all if it does on one, or if their States differ.
func bindAll(ctx context.Context, g *pg.Group, s State, label string) (*binding, error) {
	if ctx == nil || g == nil {
		return nil, invalidf("the context or the group is nil")
	}
	fingerprint := crc32.NewIEEE()
	b, err := bind(g, s)
	if err == nil {
		for _, t := range b.tensors {
			fmt.Fprintln(fingerprint, t.name, t.layout)
		}
	}
	return b, agree(ctx, g, label, "State (its names, types or shapes)", fingerprint.Sum32(), err)
}

// bind is local.
func bind(g *pg.Group, s State) (_ *binding, err error) {
	b := &binding{group: g, sampler: s.Sampler}
	if b.models, err = s.models(g); err != nil {
		return nil, err
	}
	for _, m := range b.models {
		if err := b.addModel(m); err != nil {
			return nil, err
		}
	}
	if s.Sampler != nil {
		p := s.Sampler.Position()
		b.position = position{[3]int64{int64(p.Epoch), int64(p.Offset), int64(p.Samples)}, [1]uint64{p.Seed}}
		b.tensors = append(b.tensors, b.position.tensors()...)
	}
	for _, name := range slices.Sorted(maps.Keys(s.Values)) {
		b.tensors = append(b.tensors, newTensor(valuesPart+"/"+name, s.Values[name], s.Values[name].Len()))
	}
	taken := make(map[string]bool, len(b.tensors))
	for _, t := range b.tensors {
		if err := t.check(); err != nil {
			return nil, err
		}
		if taken[t.name] {
			return nil, invalidf("two arrays are named %q", t.name)
		}
		taken[t.name] = true
	}
	return b, nil
}

func (b *binding) addModel(m namedModel) error {
	if m.Accumulating {
		return invalidf("the model %q is in the middle of a step, with gradients that a checkpoint does not hold", m.name)
	}
	weights, solver, err := m.Arrays()
	if err != nil {
		return err
	}
	for _, a := range weights {
		b.tensors = append(b.tensors, newTensor(m.name+weightsPart+a.Name, a.Data, a.Shape...))
	}
	for _, a := range solver {
		b.tensors = append(b.tensors, newTensor(m.name+solverPart+a.Name, a.Data, a.Shape...))
	}
	statistics, err := normTensors(m.name, m.Norms())
	b.tensors = append(append(b.tensors, statistics...), newTensor(m.name+stepsPart, pg.Of(m.Steps)))
	return err
}

func normTensors(model string, norms []*gorgonia.BatchNormOp) (tensors []tensor, _ error) {
	for i, op := range norms {
		mean, variance := op.Stats()
		for j, value := range []gorgonia.Value{mean, variance} {
			data, err := ddp.Buffer(value)
			if err != nil {
				return nil, err
			}
			name := fmt.Sprint(model, normsPart, i, "/", []string{"running_mean", "running_var"}[j])
			tensors = append(tensors, newTensor(name, data, data.Len()))
		}
	}
	return tensors, nil
}

func hookTensors(model string, state reducer.HookState) []tensor {
	tensors := []tensor{newTensor(model+hookSteps, pg.Of([]int64{int64(state.Step)}))}
	for _, a := range state.Arrays {
		if a.Ranks == 0 {
			tensors = append(tensors, newTensor(model+hookPart+a.Name, a.Data, a.Data.Len()))
		} else {
			tensors = append(tensors, newTensor(model+byRankPart+a.Name, a.Data, a.Ranks, a.Data.Len()/a.Ranks))
		}
	}
	return tensors
}

// gather returns, on rank 0, all that a checkpoint holds. All ranks call it.
func (b *binding) gather(ctx context.Context) ([]tensor, error) {
	tensors := slices.Clone(b.tensors)
	for _, m := range b.models {
		if err := m.model.AverageWeights(ctx); err != nil {
			return nil, err
		}
		state, err := m.Reducer.GatherHookState(ctx, 0)
		if err != nil {
			return nil, err
		}
		tensors = append(tensors, hookTensors(m.name, state)...)
	}
	return tensors, nil
}

// snapshot returns a copy of this rank's state, in the memory of an earlier one where that fits. It is local.
func (b *binding) snapshot(earlier []tensor) []tensor {
	copies := make([]tensor, len(b.tensors))
	for i, t := range b.tensors {
		if copies[i] = t; i < len(earlier) && earlier[i].dtype == t.dtype && earlier[i].data.Len() == t.data.Len() {
			copies[i].data = earlier[i].data
		} else {
			copies[i].data, _ = pg.NewBuffer(t.dtype, t.data.Len()) // such a buffer exists already
		}
		copy(copies[i].data.Bytes(), t.data.Bytes())
	}
	for _, m := range b.models {
		copies = append(copies, hookTensors(m.name, m.Reducer.HookState())...)
	}
	return copies
}
