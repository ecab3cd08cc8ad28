package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/lockstep-go/lockstep/internal/auth"
	"github.com/lockstep-go/lockstep/internal/jobenv"
	"github.com/lockstep-go/lockstep/internal/ranks"
	"github.com/lockstep-go/lockstep/internal/supervise"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/store"
)

// spentKey marks a store of rank 0's whose job is complete, and which will go away with it.
const spentKey = "lockstep/spent"

// failedLinger is how long a store of rank 0's outlasts a failure, so that Close never waits long for a stuck rank.
const failedLinger = time.Second

// A member is what a rank holds besides its group.
type member struct {
	plan
	store  store.Store
	server *store.Server // if this rank serves the store
	// untilJoined lists what is to be undone once all ranks have joined, or failed to.
	untilJoined  []func()
	stopLifeline func()
}

func (m *member) join(ctx context.Context) (*pg.Group, error) {
	ctx, cancel := context.WithTimeout(ctx, m.group.Timeout)
	defer cancel()
	m.stopLifeline = supervise.WatchLifeline(m.env(jobenv.LifelineVariable))
	group, err := m.connect(ctx)
	m.endJoining()
	if err == nil {
		return group, nil
	}
	err = m.explain(ctx, err)
	m.report(err, err)
	_ = m.leave(err) // the first error is the one that matters
	return nil, err
}

func (m *member) connect(ctx context.Context) (*pg.Group, error) {
	if err := m.confine(); err != nil {
		return nil, err
	}
	if locator := m.locator(); locator != nil {
		return m.connectBy(ctx, locator)
	}
	client, err := m.reachStore(ctx)
	if err != nil {
		return nil, err
	}
	m.store = client
	if m.job.Launcher != jobenv.Lockstep {
		return m.formGroup(ctx, client)
	}
	ctx, cancel := context.WithCancel(ctx)
	absentee := make(chan error, 1)
	go func() {
		lost := supervise.AwaitAbsentee(ctx, client, m.job.Restarts)
		if absentee <- lost; lost != nil {
			cancel()
		}
	}()
	group, err := m.formGroup(ctx, client)
	cancel()
	if lost := <-absentee; lost != nil && err != nil {
		return nil, lost
	}
	return group, err
}

func (m *member) formGroup(ctx context.Context, client *store.Client) (*pg.Group, error) {
	attempt, err := m.hearRankZero(ctx, client, rand.Text())
	if err != nil {
		return nil, err
	}
	keys := store.WithPrefix(client, "lockstep/"+attempt)
	if m.group.Address, err = m.address(ctx, client, keys); err != nil {
		return nil, err
	}
	// Until the joining is sealed, a failure is for join to clean up.
	onClose, sealed := m.group.OnClose, false
	m.group.Store = store.WithPrefix(keys, "group")
	m.group.OnClose = func(failure error) error {
		if !sealed || onClose == nil {
			return nil
		}
		return onClose(failure)
	}
	group, err := pg.New(ctx, m.group)
	if err != nil {
		return nil, err
	}
	if err := m.seal(ctx, keys); err != nil {
		group.Abort(err)
		_ = group.Close() // the first error is the one that matters
		return nil, err
	}
	sealed = true
	return group, nil
}

func (m *member) connectBy(ctx context.Context, locator Locator) (*pg.Group, error) {
	place, err := locator.Locate(ctx)
	if err != nil {
		return nil, err
	}
	c := m.group
	m.store, c.Store, c.Rank, c.Size, c.LocalRank = place.Store, place.Store, place.Rank, place.Size, place.LocalRank
	c.Address, c.Secret = cmp.Or(c.Address, place.Address), cmp.Or(place.Secret, c.Secret)
	if m.job.Launcher != jobenv.None && (c.Rank != m.job.Rank || c.Size != m.job.Size) {
		return nil, invalid(fmt.Errorf("%s started this process as rank %d of %d, but %s makes it rank %d of %d: "+
			"use the launcher that came with that library", m.job.Launcher, m.job.Rank, m.job.Size, locator.Name(), c.Rank, c.Size))
	}
	m.job.Launcher = jobenv.None // no supervisor reads this store
	return pg.New(ctx, c)
}

// seal keeps the ranks from going on, perhaps to join again, while rank 0 still answers newcomers.
func (m *member) seal(ctx context.Context, keys store.Store) error {
	if m.job.Launcher == jobenv.Lockstep {
		if err := supervise.MarkJoined(ctx, m.store, m.job.Restarts, m.job.Rank); err != nil {
			return err
		}
	}
	if m.job.Rank != 0 {
		return keys.Wait(ctx, "sealed")
	}
	m.endJoining()
	if m.server != nil {
		if err := m.store.Set(ctx, spentKey, nil); err != nil {
			return err
		}
	}
	return keys.Set(ctx, "sealed", nil)
}

func (m *member) endJoining() {
	for _, undo := range slices.Backward(m.untilJoined) {
		undo()
	}
	m.untilJoined = nil
}

// reachStore connects to the job's store, which rank 0 first starts if the launcher has none.
func (m *member) reachStore(ctx context.Context) (_ *store.Client, err error) {
	master := m.job.Master
	if master == (jobenv.Master{}) {
		return m.reachStoreByFile(ctx)
	}
	if m.job.Served {
		return store.Dial(ctx, master.String(), m.trust)
	}
	if m.job.OneHost() && master.IsName() && m.trust.TLS == nil {
		master.Host = "127.0.0.1"
	}
	manyHosts := m.job.LocalSize > 0 && !m.job.OneHost()
	if m.job.Rank == 0 {
		m.server, err = master.Serve(ctx, m.trust, manyHosts)
	} else {
		err = master.CheckProtected(ctx, m.trust, manyHosts)
	}
	if err != nil {
		return nil, err
	}
	return dialFresh(ctx, master.String(), m.trust)
}

// dialFresh passes over the store of an earlier job that has yet to give up the port.
func dialFresh(ctx context.Context, address string, trust store.TCPConfig) (*store.Client, error) {
	const allowedHangUps = 2 // as from that store while it closes
	for delay, hangUps := 50*time.Millisecond, 0; ; delay = min(2*delay, time.Second) {
		client, err := store.Dial(ctx, address, trust)
		if err == nil {
			var spent bool
			if spent, err = client.Check(ctx, spentKey); err == nil && !spent {
				return client, nil
			}
			client.Close()
		}
		if err != nil {
			if hangUps++; hangUps > allowedHangUps || ctx.Err() != nil || errors.Is(err, auth.ErrDenied) {
				return nil, err
			}
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", cmp.Or(err, fmt.Errorf("the store at %s belongs to a job that has all its ranks", address)), ctx.Err())
		}
	}
}

// reachStoreByFile is for a launcher that gives no address to the ranks of one host. Rank 0 picks a port and a secret,
// and passes them on through a private file, which it removes once all have joined.
func (m *member) reachStoreByFile(ctx context.Context) (*store.Client, error) {
	path := filepath.Join(os.TempDir(), fmt.Sprintf("lockstep-%d-%.8x", os.Getuid(), sha256.Sum256([]byte(m.job.ID))))
	file, err := store.OpenFile(ctx, path)
	if err != nil {
		return nil, err
	}
	m.untilJoined = append(m.untilJoined, func() { file.Close() })
	var directions string
	if m.job.Rank == 0 {
		m.untilJoined = append(m.untilJoined, func() { os.Remove(path); os.Remove(path + ".lock") })
		secret := rand.Text()
		if m.server, err = store.Listen("127.0.0.1:0", store.TCPConfig{Secret: secret}); err != nil {
			return nil, err
		}
		directions = m.server.Addr().String() + " " + secret
	}
	if directions, err = m.hearRankZero(ctx, file, directions); err != nil {
		return nil, err
	}
	address, secret, _ := strings.Cut(directions, " ")
	m.group.Secret = cmp.Or(m.group.Secret, secret)
	return store.Dial(ctx, address, store.TCPConfig{Secret: secret})
}

// address picks where this rank listens: the address from which it reached the store, since the others got there too.
// If that is loopback only because the master's name is so on its own host, it is where the others reached the store.
func (m *member) address(ctx context.Context, client *store.Client, keys store.Store) (netip.Addr, error) {
	own := cmp.Or(m.group.Address, client.LocalAddr())
	control, err := store.NewControl(keys, m.job.Rank, m.job.Size)
	if err != nil {
		return own, err
	}
	if m.job.OneHost() && m.job.Served && !m.group.Address.IsValid() && !own.IsLoopback() {
		own = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	root := m.job.Rank
	if m.job.OneHost() || m.group.Address.IsValid() || !own.IsLoopback() {
		root = (root + 1) % m.job.Size // tell, but do not wait to hear
	}
	reached, err := control.Gather(ctx, "reached", []byte(client.RemoteAddr().String()), root)
	for _, text := range reached {
		if remote, _ := netip.ParseAddr(string(text)); m.job.Size > 1 && remote.IsValid() && !remote.IsLoopback() {
			return remote, nil
		}
	}
	return own, err
}

// explain gives an error of joining its class, and names the ranks that were waited for.
func (m *member) explain(ctx context.Context, err error) error {
	if _, classed := errors.AsType[*pg.Error](err); classed || errors.Is(err, pg.ErrInvalid) {
		return err
	}
	failure := &pg.Error{Class: pg.ErrAborted, Op: fmt.Sprintf("join as rank %d of %d", m.job.Rank, m.job.Size), Reason: err.Error(), Cause: err}
	if m.locator() != nil {
		failure.Op = "join over " + m.group.Backend.Name()
	}
	missing, incomplete := errors.AsType[*store.MissingError](err)
	switch {
	case errors.Is(err, store.ErrUnprotected) || errors.Is(err, auth.ErrDenied):
		failure.Class = pg.ErrInvalid
	case !errors.Is(ctx.Err(), context.DeadlineExceeded):
	case incomplete:
		failure.Class, failure.Ranks, failure.Reason = pg.ErrTimeout, missing.Ranks, ranks.Name(missing.Ranks)+" did not join"
	case m.job.Rank != 0 && (m.store != nil || !m.job.Served):
		failure.Class, failure.Ranks, failure.Reason = pg.ErrTimeout, []int{0}, "rank 0 did not answer: "+failure.Reason
	default:
		failure.Class = pg.ErrTimeout
	}
	return failure
}

// report tells Lockstep's supervisor how this rank ends: with err, and with its group in that state.
func (m *member) report(err, groupFailure error) {
	if m.job.Launcher != jobenv.Lockstep || m.store == nil {
		return
	}
	var r supervise.Report
	if err != nil {
		r.Error = err.Error()
	}
	if failure, ok := errors.AsType[*pg.Error](groupFailure); ok && len(failure.Ranks) > 0 && !slices.Contains(failure.Ranks, m.job.Rank) {
		r.Noticed, r.Blamed = failure.Error(), failure.Ranks
	} else if errors.Is(err, pg.ErrPeerLost) { // in a subgroup, whose ranks have other numbers
		r.Noticed = r.Error
	}
	if r.Error != "" || r.Noticed != "" {
		r.Send(m.store, m.job.Restarts, m.job.Rank)
	}
}

// leave releases the store. If this rank serves it, that is once the others have finished with it.
func (m *member) leave(failure error) (err error) {
	defer m.stopLifeline()
	if m.store != nil {
		err = m.store.Close()
	}
	if m.server != nil {
		patience := m.group.Timeout
		if failure != nil {
			patience = failedLinger
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		_ = m.server.Shutdown(ctx) // this rank's work is done, even if another's takes longer
	}
	return err
}
