package tcp_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestConformance(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: tcp.Connector{}, Secret: "secret"}, pgtest.Options{})
}

// varied is the TCP backend with a configuration that differs by rank.
type varied func(*pg.Config)

func (varied) Name() string { return "tcp" }

func (vary varied) Connect(ctx context.Context, c pg.Config) (pg.Backend, error) {
	vary(&c)
	return tcp.Connector{}.Connect(ctx, c)
}

func run(t testing.TB, size int, backend pg.Connector, rank func(context.Context, *pg.Group) error) error {
	return errors.Join(pgtest.Errors(t.Context(), pg.Config{Size: size, Backend: backend}, rank)...)
}

func countRanks(ctx context.Context, g *pg.Group) error {
	count := []int32{1}
	if err := g.AllReduce(ctx, pg.Of(count), pg.Sum); err != nil || int(count[0]) == g.Size() {
		return err
	}
	return fmt.Errorf("counted %d ranks of %d", count[0], g.Size())
}

func TestIPv4AndIPv6RanksConnect(t *testing.T) {
	require.NoError(t, run(t, 4, varied(func(c *pg.Config) {
		c.Address = netip.MustParseAddr([]string{"127.0.0.1", "::1", "::ffff:127.0.0.1", "::1"}[c.Rank])
	}), countRanks))
}

func TestInterfaceOverridesTheAddress(t *testing.T) {
	devices, err := net.Interfaces()
	require.NoError(t, err)
	loopback := devices[slices.IndexFunc(devices, func(d net.Interface) bool { return d.Flags&net.FlagLoopback != 0 })]
	c := pg.Config{Size: 2, Backend: tcp.Connector{Interface: loopback.Name}, Address: netip.MustParseAddr("127.9.9.9")}
	require.NoError(t, errors.Join(pgtest.Errors(t.Context(), c, countRanks)...))
}

func TestBadAddressesAreRefused(t *testing.T) {
	for want, backend := range map[string]pg.Connector{
		`"nosuch0"`:           tcp.Connector{Interface: "nosuch0"},
		"cannot dial 0.0.0.0": varied(func(c *pg.Config) { c.Address = netip.IPv4Unspecified() }),
	} {
		err := run(t, 2, backend, countRanks)
		assert.ErrorIs(t, err, pg.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
}

func TestOneRanksBadAddressFailsTheOthersAtOnce(t *testing.T) {
	errs := pgtest.Errors(t.Context(), pg.Config{Size: 3, Backend: varied(func(c *pg.Config) {
		if c.Rank == 1 {
			c.Address = netip.IPv6Unspecified()
		}
	})}, countRanks)
	for _, err := range errs {
		assert.ErrorIs(t, err, pg.ErrInvalid)
		assert.ErrorContains(t, err, "rank 1")
	}
}

func TestRanksWithAnotherSecretAreRefused(t *testing.T) {
	err := run(t, 2, varied(func(c *pg.Config) { c.Secret = fmt.Sprint("secret", c.Rank) }), countRanks)
	assert.ErrorContains(t, err, "do not share a secret")
}

func TestGatherOfDifferentCountsShowsBothCalls(t *testing.T) {
	errs := pgtest.Errors(t.Context(), pg.Config{Size: 3, Backend: tcp.Connector{}}, func(ctx context.Context, g *pg.Group) error {
		count := []int{12, 1, 1}[g.Rank()]
		return g.Gather(ctx, pg.Of(make([]float32, 3*count)), pg.Of(make([]float32, count)), 0)
	})
	for _, err := range errs {
		assert.ErrorIs(t, err, pg.ErrMismatch)
		assert.ErrorContains(t, err, "rank 0 made gather float32[12]")
		assert.ErrorContains(t, err, "gather float32[1] ")
	}
}

func TestSixtyFourRanksCompleteEveryCollective(t *testing.T) {
	c := pg.Config{Size: 64, Backend: tcp.Connector{}, Timeout: 5 * time.Minute}
	errs := pgtest.Errors(t.Context(), c, func(ctx context.Context, g *pg.Group) error {
		for _, count := range []int{1, 1100} { // parts that are relayed, and parts that go straight
			if err := everyCollective(ctx, g, count); err != nil {
				return fmt.Errorf("parts of %d: %w", count, err)
			}
		}
		return nil
	})
	require.NoError(t, errors.Join(errs...))
}

func everyCollective(ctx context.Context, g *pg.Group, count int) error {
	rank, size, root := int32(g.Rank()), int32(g.Size()), g.Size()-2
	part := func(value int32) pg.Buffer { return pg.Of(slices.Repeat([]int32{value}, count)) }
	whole := func(first, step int32) pg.Buffer {
		parts := make([][]int32, size)
		for r := range size {
			parts[r] = slices.Repeat([]int32{first + r*step}, count)
		}
		return pg.Of(slices.Concat(parts...))
	}
	total := size * (size - 1) / 2
	for _, check := range []struct {
		op   pg.Op
		want pg.Buffer
	}{
		{pg.BarrierOp(), pg.Buffer{}},
		{pg.BroadcastOp(whole(rank, 1), root), whole(int32(root), 1)},
		{pg.AllReduceOp(part(rank), pg.Sum), part(total)},
		{pg.AllReduceOp(whole(rank, 1), pg.Sum), whole(total, size)},
		{pg.ReduceToOp(whole(rank, 1), pg.Sum, root), whole(total, size)},
		{pg.AllGatherOp(whole(0, 0), part(rank)), whole(0, 1)},
		{pg.GatherOp(whole(0, 0), part(rank), root), whole(0, 1)},
		{pg.ScatterOp(part(-1), whole(0, 1), root), part(rank)},
		{pg.ReduceScatterOp(part(-1), whole(rank, 1), pg.Sum), part(total + rank*size)},
		{pg.AllToAllOp(whole(0, 0), whole(100*rank, 1), nil, nil), whole(rank, 100)},
	} {
		if err := g.Do(ctx, check.op); err != nil {
			return err
		}
		rootOnly := check.op.Kind == pg.KindReduce || check.op.Kind == pg.KindGather
		if (!rootOnly || g.Rank() == root) && string(check.op.Out.Bytes()) != string(check.want.Bytes()) {
			return fmt.Errorf("%v gave a wrong result", check.op)
		}
	}
	return nil
}

func TestAllocationDoesNotGrowWithTheMessage(t *testing.T) {
	const size, bytes = 3, 32 << 20
	var before, after runtime.MemStats
	require.NoError(t, run(t, size, tcp.Connector{}, func(ctx context.Context, g *pg.Group) error {
		data := make([]float32, bytes/4)
		measure := func(stats *runtime.MemStats) error {
			err := g.Barrier(ctx)
			if g.Rank() == 0 {
				runtime.ReadMemStats(stats)
			}
			return errors.Join(err, g.Barrier(ctx))
		}
		return errors.Join(g.AllReduce(ctx, pg.Of(data[:len(data)/8]), pg.Sum), measure(&before),
			g.AllReduce(ctx, pg.Of(data), pg.Sum), measure(&after))
	}))
	if runtime.GOOS == "linux" { // elsewhere, the race detector empties the pool of staging buffers at random
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(64<<10))
	}
}

func BenchmarkAllReduce(b *testing.B) {
	for _, bytes := range []int{8, 64 << 10, 1 << 20, 25 << 20} {
		b.Run(fmt.Sprint(bytes), func(b *testing.B) {
			b.SetBytes(int64(bytes))
			var started sync.Once
			require.NoError(b, run(b, 2, tcp.Connector{}, func(ctx context.Context, g *pg.Group) error {
				data := pg.Of(make([]float32, bytes/4))
				err := g.AllReduce(ctx, data, pg.Sum)
				started.Do(b.ResetTimer)
				for i := 0; i < b.N && err == nil; i++ {
					err = g.AllReduce(ctx, data, pg.Sum)
				}
				return err
			}))
		})
	}
}
