package ddp_test

import (
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
)

func TestDriftIsNamedByDefault(t *testing.T) {
	errs := attempt(t, mlps(3, 4), same(ddp.Config{}), func(r replica) error {
		err := r.steps(5, sgd())
		if r.rank == 2 {
			r.Params[2].Value().(*tensor.Dense).SetF64(7, 0.5)
		}
		return errors.Join(err, r.steps(5, sgd()), r.group.Barrier(r.ctx))
	})
	requireAllFail(t, errs, ddp.ErrDrift, `"w2" on rank 2`)
}

func TestSteppingAfterAccumulateAloneIsCaught(t *testing.T) {
	errs := attempt(t, mlps(2, 4), same(ddp.Config{}), func(r replica) error {
		r.Feed(4 * r.rank)
		err := errors.Join(r.Accumulate(), sgd().Step(G.NodesToValueGrads(r.Params)))
		r.Reset()
		return errors.Join(err, r.steps(2, sgd()), r.group.Barrier(r.ctx))
	})
	requireAllFail(t, errs, ddp.ErrDrift)
}

func TestAllRanksSkipAStepWithANaN(t *testing.T) {
	for _, synced := range []bool{false, true} {
		core, logs := observer.New(zap.WarnLevel)
		config := ddp.Config{SkipNonFinite: true, SyncBatchNorm: synced, Logger: zap.New(core)}
		clean, spoilt := convNets(4, 4, 4), convNets(4, 4, 4)
		train(t, clean, same(config), func(r replica) error { return errors.Join(r.steps(1, sgd()), r.steps(2, sgd())) })
		train(t, spoilt, same(config), func(r replica) error {
			err := r.steps(1, sgd())
			r.Feed(77)
			if r.rank == 0 {
				r.Inputs[0].Value().(*tensor.Dense).SetF64(3, math.NaN())
			}
			assert.ErrorIs(t, r.RunAll(), ddp.ErrSkipped)
			assert.Equal(t, zerosLike(r.Weights()), r.Gradients())
			return errors.Join(err, r.steps(2, sgd()))
		})
		require.Equal(t, clean[0].Weights(), spoilt[2].Weights())
		require.Equal(t, clean[0].Statistics(), spoilt[2].Statistics())
		require.Equal(t, 3, logs.Len())
		fields := logs.All()[0].ContextMap()
		assert.Contains(t, fields["on"], "rank 0")
		assert.Len(t, spoilt[0].Graph.ByName(fields["parameter"].(string)), 1)
	}
}
