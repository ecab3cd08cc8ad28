package reducer

import (
	"context"
	"slices"

	"github.com/lockstep-go/lockstep/pg"
)

// gather returns every rank's own, which is not empty, by rank.
func gather[T pg.Element](ctx context.Context, g *pg.Group, own []T) ([][]T, error) {
	all := make([]T, g.Size()*len(own))
	if err := g.AllGather(ctx, pg.Of(all), pg.Of(own)); err != nil {
		return nil, err
	}
	return slices.Collect(slices.Chunk(all, len(own))), nil
}

func where(among []int, holds func(int) bool) []int {
	return slices.DeleteFunc(slices.Clone(among), func(i int) bool { return !holds(i) })
}

// dissenters returns the ranks whose value is not the commonest, and one whose value is. The lower rank wins a tie.
func dissenters[T comparable](among []int, value func(rank int) T) (odd []int, usual int) {
	if len(among) == 0 {
		return nil, 0
	}
	votes := map[T]int{}
	for _, rank := range among {
		votes[value(rank)]++
	}
	usual = slices.MaxFunc(among, func(a, b int) int { return votes[value(a)] - votes[value(b)] })
	return where(among, func(rank int) bool { return value(rank) != value(usual) }), usual
}
