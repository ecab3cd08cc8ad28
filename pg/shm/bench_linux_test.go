package shm_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
)

// BenchmarkAllReduce is for profiling, on two goroutine ranks. The comparison with peers is in benchmarks/.
func BenchmarkAllReduce(b *testing.B) {
	for _, memory := range []string{"alloc", "heap"} {
		for _, bytes := range []int{8, 4 << 10, 64 << 10, 1 << 20, 25 << 20} {
			b.Run(fmt.Sprint(memory, "/", bytes), func(b *testing.B) {
				b.SetBytes(int64(bytes))
				b.ReportAllocs()
				pgtest.Run(b, 2, func(ctx context.Context, g *pg.Group) (err error) {
					data := pg.Of(make([]float32, bytes/4))
					if memory == "alloc" {
						if data, err = g.Alloc(ctx, pg.Float32, bytes/4); err != nil {
							return err
						}
						defer func() { err = errors.Join(err, data.Free()) }()
					}
					err = g.AllReduce(ctx, data, pg.Sum)
					if g.Rank() == 0 {
						b.ResetTimer()
						defer b.StopTimer()
					}
					for i := 0; i < b.N && err == nil; i++ {
						err = g.AllReduce(ctx, data, pg.Sum)
					}
					return err
				})
			})
		}
	}
}
