package checkpoint

import (
	"context"
	"errors"
	"math"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	G "gorgonia.org/gorgonia"
	T "gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

func TestDynamicModelKeepsLoadedStatisticsThroughASkippedStep(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run")
	saved := saveAfter(t, 4, path)
	nets := []*models.Net{newNet(8, 12), newNet(9, 12)}
	machines := []G.VM{}
	for _, net := range nets {
		machines = append(machines, G.NewTapeMachine(net.Graph, G.BindDualValues(net.Params...)))
	}
	pgtest.Run(t, 2, func(ctx context.Context, g *pg.Group) error {
		net, machine := nets[g.Rank()], machines[g.Rank()]
		defer machine.Close()
		other, err := recipe{}.start(ctx, g)
		if err != nil {
			return err
		}
		defer other.model.Close()
		s, c := other.state(), ddp.Config{Dynamic: true, SkipNonFinite: true, Solver: solver.NewAdam(solver.AdamConfig{})}
		if s.Model, err = ddp.New(ctx, g, net.Params, c); err != nil {
			return err
		}
		defer s.Model.Close()
		if err := Load(ctx, g, path, s); err != nil {
			return err
		}
		building.Lock() // gorgonia's machines share pools
		net.Feed(0)
		net.Inputs[0].Value().Data().([]float32)[0] = float32(math.NaN())
		err = machine.RunAll()
		building.Unlock()
		assert.ErrorIs(t, s.Model.Reduce(ctx, net.Graph), ddp.ErrSkipped)
		assert.Equal(t, saved.Statistics, net.Statistics())
		return err
	})
}

func TestEverySolverGoesOnBitForBit(t *testing.T) {
	for name, newSolver := range map[string]func() G.Solver{
		"SGD":      func() G.Solver { return solver.NewSGD(solver.SGDConfig{Momentum: 0.9}) },
		"Vanilla":  func() G.Solver { return G.NewVanillaSolver() },
		"Momentum": func() G.Solver { return G.NewMomentum() },
		"Adam":     func() G.Solver { return G.NewAdamSolver() },
		"RMSProp":  func() G.Solver { return G.NewRMSPropSolver() },
		"AdaGrad":  func() G.Solver { return G.NewAdaGradSolver() },
	} {
		trainTo := func(steps int, dir string) [][]float64 {
			net, s := models.New(T.Float32, 1).MLP(batchSize), newSolver()
			pgtest.Run(t, 1, func(ctx context.Context, g *pg.Group) error {
				return Run(ctx, g, Config{Dir: dir, Every: 3}, func(ctx context.Context, g *pg.Group, k *Keeper) error {
					m, err := ddp.New(ctx, g, net.Params, ddp.Config{Solver: s})
					if err != nil {
						return err
					}
					defer m.Close()
					for err = k.Resume(ctx, State{Model: m}); err == nil && m.Steps() < steps; m.Reset() {
						net.Feed(m.Steps())
						err = errors.Join(m.RunAll(), s.Step(G.NodesToValueGrads(net.Params)), k.Step(ctx))
					}
					return err
				})
			})
			return net.Weights()
		}
		dir := t.TempDir()
		trainTo(4, dir)
		require.Equal(t, trainTo(7, ""), trainTo(7, dir), name)
	}
}

// The loop is the one that the manual shows.
func TestWorkAtAnEpochsEndIsDoneOnce(t *testing.T) {
	stoppingAfter := func(steps int) script {
		return func(ctx context.Context, _ int, t *trainee, k *Keeper) error {
			for epoch := t.batches.Position().Epoch; epoch < 3; epoch++ {
				for b := range t.batches.Epoch(epoch) {
					if t.model.Steps()+1 == steps {
						t.model.RequestStop()
					}
					if err := errors.Join(t.step(ctx, b), k.Step(ctx)); err != nil {
						return err
					}
				}
				t.adam.SetLearnRate(t.adam.LearnRate() / 2)
			}
			return k.Save(ctx)
		}
	}
	want, c := mustKeep(t, 2, Config{}, stoppingAfter(0))[0], Config{Dir: t.TempDir()}
	for _, steps := range []int{7, 9, 0} { // at an epoch's end, within the next, never
		mustKeep(t, 2, c, stoppingAfter(steps))
	}
	got := mustKeep(t, 2, c, stoppingAfter(0))[0]
	require.Equal(t, want.outcome(), got.outcome())
	require.Equal(t, 0.01/8, got.adam.LearnRate())
}

func TestSecondResumeIsRefused(t *testing.T) {
	for _, c := range []Config{{Dir: t.TempDir()}, {MinRanks: 1}} {
		errs := make([]error, 2)
		mustKeep(t, 2, c, func(ctx context.Context, rank int, t *trainee, k *Keeper) error {
			errs[rank] = k.Resume(ctx, State{Model: t.model})
			return nil
		})
		requireSame(t, errs, pg.ErrInvalid, "Resume has been called already")
	}
}

func TestSurvivorsMakeUpForASaveThatTheLossCutShort(t *testing.T) {
	c := Config{Dir: t.TempDir(), Every: 4, Keep: 10, MinRanks: 2}
	_, errs := keep(t, 3, c, func(ctx context.Context, first int, t *trainee, k *Keeper) error {
		return t.train(ctx, func(ctx context.Context) error {
			if first == 0 && t.model.Steps() == 4 {
				_, _ = bindAll(ctx, t.group, t.state(), "save") // so the others have begun to save
				return errLost
			}
			return k.Step(ctx)
		})
	})
	require.NoError(t, errors.Join(errs[1:]...))
	require.Equal(t, "step-000000005.safetensors", namesIn(t, c.Dir)[0])
}

func TestResumeTellsOfAFreshStartAndOfASolverThatIsNotSaved(t *testing.T) {
	core, heard := observer.New(zap.InfoLevel)
	for _, c := range []struct {
		dir      string
		solver   G.Solver
		warnings int
		starts   int
	}{{"", nil, 0, 0}, {t.TempDir(), nil, 1, 1}, {t.TempDir(), G.NewVanillaSolver(), 0, 1}} {
		pgtest.Run(t, 1, func(ctx context.Context, g *pg.Group) error {
			m, err := ddp.New(ctx, g, newNet(1, 12).Params, ddp.Config{Solver: c.solver, Logger: zap.New(core)})
			if err != nil {
				return err
			}
			defer m.Close()
			return Run(ctx, g, Config{Dir: c.dir, Logger: zap.New(core)}, func(ctx context.Context, _ *pg.Group, k *Keeper) error {
				return k.Resume(ctx, State{Model: m})
			})
		})
		require.Equal(t, c.warnings, heard.FilterMessageSnippet("Config.Solver").Len())
		require.Equal(t, c.starts, heard.FilterMessageSnippet("no checkpoint").Len())
		heard.TakeAll()
	}
}

func TestLoadWeightsDoesNotGuessWhichBatchNormIsMeant(t *testing.T) {
	chain := func(from int, widths ...int) *models.Net {
		n := models.New(T.Float32, 1)
		n.Out = n.Input("x", batchSize, 5)
		for i, width := range widths {
			name := strconv.Itoa(from + i)
			n.Out = n.Norm(name, n.Linear(name, n.Out, width))
		}
		return n
	}
	path, whole := filepath.Join(t.TempDir(), "run"), chain(0, 5, 6, 5, 5)
	whole.Fit(whole.Out).Feed(0)
	pgtest.Run(t, 1, func(ctx context.Context, g *pg.Group) error {
		m, err := ddp.New(ctx, g, whole.Params, ddp.Config{})
		if err != nil {
			return err
		}
		defer m.Close()
		return errors.Join(m.RunAll(), Save(ctx, g, path, State{Model: m}))
	})
	err := LoadWeights(path, "", chain(3, 5).Params)
	require.ErrorIs(t, err, ErrIncompatible)
	require.ErrorContains(t, err, "make all the model's layers")

	stem := chain(0, 5, 6)
	require.NoError(t, LoadWeights(path, "", stem.Params))
	require.Equal(t, whole.Statistics()[:4], stem.Statistics())
}
