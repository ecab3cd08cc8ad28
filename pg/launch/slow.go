package launch

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/lockstep-go/lockstep/internal/ranks"
	"github.com/lockstep-go/lockstep/pg/store"
)

// slowJoin is how long joining may take in silence, unless half the timeout is less. Collectives have the same rule.
const slowJoin = 30 * time.Second

// after calls f once delay has passed, unless stop is called first. stop ends f's context and waits for it.
func after(ctx context.Context, delay time.Duration, f func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var waiting sync.WaitGroup
	waiting.Go(func() {
		select {
		case <-time.After(delay):
			f(ctx)
		case <-ctx.Done():
		}
	})
	return func() { cancel(); waiting.Wait() }
}

// warnIfSlow says what this rank is waiting for, if it still is after a while.
func (m *member) warnIfSlow(ctx context.Context, awaited func(context.Context) string) (stop func()) {
	return after(ctx, m.warnAfter, func(ctx context.Context) {
		if what := awaited(ctx); what != "" {
			m.group.Logger.Warn("still waiting to join",
				zap.Int("rank", m.job.Rank), zap.String("missing", what), zap.Duration("timeout", m.group.Timeout))
		}
	})
}

// absentees names the ranks that have yet to say where they reached the store, or returns "" if it knows of none.
func (m *member) absentees(ctx context.Context, keys store.Store) string {
	arrived, err := store.WithPrefix(keys, reachedCall).List(ctx)
	missing := slices.DeleteFunc(ranks.All(m.job.Size), func(rank int) bool {
		_, found := slices.BinarySearch(arrived, fmt.Sprint(rank))
		return found || rank == m.job.Rank
	})
	if err != nil || len(missing) == 0 {
		return ""
	}
	return ranks.Name(missing)
}

// warnIfHidden speaks up if ranks are slow to come to a store that other hosts, should there be any, cannot reach.
func (m *member) warnIfHidden(ctx context.Context) {
	address := m.server.Addr().(*net.TCPAddr)
	if !address.IP.IsLoopback() {
		return
	}
	m.untilJoined = append(m.untilJoined, after(ctx, 3*time.Second, func(context.Context) {
		m.group.Logger.Warn("still waiting for ranks, but MASTER_ADDR means loopback here, which no other host can reach: "+
			"if there are others, give this host's IP address instead, or set LOCAL_WORLD_SIZE",
			zap.String("name", m.job.Master.Host), zap.Stringer("listening", address))
	}))
}
