package ddp_test

import (
	"context"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/internal/models"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

// BenchmarkStep is a whole step of a 784-1024-1024-10 classifier on two ranks, for profiling the wrapper.
func BenchmarkStep(b *testing.B) {
	nets := build(2, func(*models.Net, int) *models.Net {
		return models.New(tensor.Float32, 1).Classifier(64, 784, 1024, 1024, 10)
	})
	b.ReportAllocs()
	pgtest.Run(b, len(nets), func(ctx context.Context, g *pg.Group) error {
		net, adam := nets[g.Rank()], solver.NewAdam(solver.AdamConfig{LearnRate: 1e-6})
		model, err := ddp.New(ctx, g, net.Params, ddp.Config{Solver: adam})
		if err != nil {
			return err
		}
		defer model.Close()
		if net.Feed(64 * g.Rank()); g.Rank() == 0 {
			b.ResetTimer()
		}
		for range b.N {
			if err := model.RunAll(); err != nil {
				return err
			}
			if err := adam.Step(G.NodesToValueGrads(net.Params)); err != nil {
				return err
			}
			model.Reset()
		}
		return nil
	})
}
