package tiered_test

import (
	"context"
	"testing"

	"github.com/lockstep-go/lockstep/internal/tiered"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

// placed puts goroutine ranks on make-believe hosts, repeating its pattern as far as the group needs.
type placed []int

func (placed) Name() string { return "placed" }

func (p placed) Connect(ctx context.Context, c pg.Config) (pg.Backend, error) {
	hosts := make([]int, c.Size)
	for rank := range hosts {
		hosts[rank] = p[rank%len(p)]
	}
	return tiered.Connect(ctx, c, "", hosts)
}

// The sizes give hosts of 2+1, 2+2, 3+2, 3+3+1 and 3+3+3 ranks, interleaved.
func TestConformance(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: placed{0, 1, 0, 1, 0, 1, 2, 2, 2}}, pgtest.Options{Sizes: []int{3, 4, 5, 7, 9}})
}
