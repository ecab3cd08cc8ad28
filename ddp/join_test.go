package ddp_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/hooks"
	"github.com/lockstep-go/lockstep/pg"
)

func tiedNets(size int) []*models.Net {
	return build(size, func(net *models.Net, _ int) *models.Net { return net.Tied(4) })
}

func TestAccumulateIsLocal(t *testing.T) {
	nets := tiedNets(2)
	train(t, nets, same(ddp.Config{}), func(r replica) (err error) {
		for i := range 3 * r.rank {
			r.Feed(8 + 4*i)
			err = errors.Join(err, r.Accumulate())
			r.Reset()
		}
		r.Feed(4 * r.rank)
		return errors.Join(err, r.RunAll())
	})
	requireClose(t, scaled(runStock(t, newNet(0).Tied(20), 0).Gradients(), 5.0/2), nets[0].Gradients(), 1e-13)
}

func TestJoinAfterFourAndEightAccumulatedBatches(t *testing.T) {
	nets := tiedNets(2)
	train(t, nets, same(ddp.Config{}), func(r replica) error {
		return errors.Join(accumulateTwice(r, 2+2*r.rank, 4*r.rank, 8, sgd()), r.Join(r.ctx))
	})
	requireEqualReplicas(t, nets)

	serial := newNet(0).Tied(4)
	for step := range 4 {
		for _, first := range []int{4, 12, 0, 8}[:4-step/2*2] {
			runStock(t, serial, 16*step+first)
		}
		require.NoError(t, G.NewVanillaSolver(G.WithLearnRate(0.05/2)).Step(G.NodesToValueGrads(serial.Params)))
	}
	requireClose(t, serial.Weights(), nets[0].Weights(), 1e-13)
	assert.Equal(t, zerosLike(serial.Weights()), nets[0].Gradients())
}

func TestGradientsAccumulatedBeforeJoinAreNotLost(t *testing.T) {
	nets := tiedNets(2)
	train(t, nets, same(ddp.Config{}), func(r replica) error {
		r.Feed(4 * r.rank)
		if r.rank == 0 {
			return errors.Join(r.Accumulate(), r.Join(r.ctx))
		}
		return errors.Join(r.RunAll(), r.Join(r.ctx))
	})
	requireClose(t, runStock(t, newNet(0).Tied(8), 0).Gradients(), nets[1].Gradients(), 1e-13)
	assert.Equal(t, zerosLike(nets[0].Weights()), nets[0].Gradients())
}

// The drift guard runs at every step, so the second and third epochs prove that the solvers are equal too.
func TestEpochsOfUnevenLengthWithEveryHook(t *testing.T) {
	for name, hook := range map[string]hooks.Hook{
		"allreduce": nil, "fp16": hooks.FP16(), "bf16": hooks.BF16(),
		"powersgd": hooks.PowerSGD(hooks.PowerSGDConfig{}), "local": hooks.LocalSGD(hooks.LocalSGDConfig{Period: 2}),
	} {
		for _, synced := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", synced), func(t *testing.T) {
				nets, adams := convNets(2, 2, 2), make([]*solver.Adam, 3)
				initial := nets[0].Weights()
				train(t, nets, func(rank int) ddp.Config {
					adams[rank] = solver.NewAdam(solver.AdamConfig{LearnRate: 0.01})
					return ddp.Config{Hook: hook, Solver: adams[rank], SyncBatchNorm: synced, DriftCheckEvery: 1, BucketBytes: 500}
				}, func(r replica) (err error) {
					for epoch := range 3 {
						err = errors.Join(err, r.steps((r.rank+epoch)%3, adams[r.rank]), r.Join(r.ctx))
					}
					return errors.Join(err, r.steps(2, adams[r.rank]), r.AverageWeights(r.ctx))
				})
				requireEqualReplicas(t, nets)
				assert.NotEqual(t, initial, nets[0].Weights())
			})
		}
	}
}

func TestFailIfUneven(t *testing.T) {
	for _, synced := range []bool{false, true} {
		nets := convNets(4, 4, 4)
		train(t, nets, same(ddp.Config{Uneven: ddp.FailIfUneven, SyncBatchNorm: synced}), func(r replica) error {
			err := r.steps(2+min(r.rank, 1), sgd())
			if r.rank == 0 {
				err = errors.Join(err, r.Join(r.ctx))
			}
			assert.ErrorIs(t, err, ddp.ErrUneven)
			assert.ErrorContains(t, err, "rank 0 ran out")
			return nil
		})
		requireEqualReplicas(t, nets)
	}
}

func TestACollectiveThatJoinCannotMirrorIsNamed(t *testing.T) {
	errs := attempt(t, mlps(2, 4), same(ddp.Config{}), func(r replica) error {
		if r.rank == 0 {
			return r.Join(r.ctx)
		}
		return errors.Join(r.steps(1, sgd()), r.group.AllReduce(r.ctx, pg.Of([]float64{1}), pg.Sum))
	})
	requireAllFail(t, errs, pg.ErrMismatch)
	require.ErrorContains(t, errs[0], "after Join")
}

func TestAStepThatOtherRanksDoNotTakePointsToJoin(t *testing.T) {
	for class, next := range map[error]func(replica) error{
		pg.ErrPeerLost: func(r replica) error { return r.group.Close() },
		pg.ErrMismatch: func(r replica) error { return r.group.Barrier(r.ctx) },
	} {
		for _, synced := range []bool{false, true} {
			errs := attempt(t, convNets(2, 2), same(ddp.Config{SyncBatchNorm: synced}), func(r replica) error {
				return errors.Join(r.steps(2-r.rank, sgd()), next(r))
			})
			assert.ErrorIs(t, errs[0], class)
			assert.ErrorContains(t, errs[0], "must call Join")
		}
	}
}

func TestBatchesOfOneAndSevenGiveTheGradientOfEight(t *testing.T) {
	batches := []int{1, 7}
	nets := build(2, func(net *models.Net, rank int) *models.Net { return net.MLP(batches[rank]) })
	train(t, nets, same(ddp.Config{}), func(r replica) error {
		r.Feed(r.rank)
		r.SetBatchWeight(float64(batches[r.rank]))
		return r.RunAll()
	})
	requireClose(t, runStock(t, newNet(0).MLP(8), 0).Gradients(), nets[0].Gradients(), 1e-14)
}

// A weight of 2 stands for the same batch twice.
func TestBatchWeightsWithAccumulation(t *testing.T) {
	weights := [][]int{{2, 1}, {0, 3}}
	nets := tiedNets(2)
	train(t, nets, same(ddp.Config{}), func(r replica) (err error) {
		for i, pass := range []func() error{r.Accumulate, r.RunAll} {
			r.Feed(8*r.rank + 4*i)
			r.SetBatchWeight(float64(weights[r.rank][i]))
			err = errors.Join(err, pass())
			r.Reset()
		}
		return err
	})
	serial := newNet(0).Tied(4)
	for _, first := range []int{0, 0, 4, 12, 12, 12} {
		runStock(t, serial, first)
	}
	requireClose(t, scaled(serial.Gradients(), 1.0/6), nets[0].Gradients(), 1e-13)
}

func TestLocalSGDAveragesATensorThatTwoParametersShare(t *testing.T) {
	nets := build(2, func(net *models.Net, _ int) *models.Net {
		w := net.Param("w", 0.5, 4, 4)
		net.Params = append(net.Params, net.Node("again", w.Value()))
		return net.Fit(G.Must(G.Mul(G.Must(G.Mul(net.Input("x", 3, 4), w)), net.Params[1])))
	})
	train(t, nets, same(ddp.Config{Hook: hooks.LocalSGD(hooks.LocalSGDConfig{})}), func(r replica) error {
		return errors.Join(r.steps(2, sgd()), r.AverageWeights(r.ctx))
	})
	requireEqualReplicas(t, nets)
}

func TestLocalSGDAveragesTheWeights(t *testing.T) {
	nets, apart := mlps(2, 4), make([][][]float64, 2)
	config := ddp.Config{Hook: hooks.LocalSGD(hooks.LocalSGDConfig{Period: 3}), DriftCheckEvery: 1}
	train(t, nets, same(config), func(r replica) error {
		err := r.steps(5, sgd())
		apart[r.rank] = r.Weights()
		return errors.Join(err, r.AverageWeights(r.ctx))
	})
	requireEqualReplicas(t, nets)
	require.NotEqual(t, apart[0], apart[1])
	assert.InDelta(t, (apart[0][0][0]+apart[1][0][0])/2, nets[0].Weights()[0][0], 1e-15)
}
