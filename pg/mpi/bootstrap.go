package mpi

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/lockstep-go/lockstep/internal/native"
	"github.com/lockstep-go/lockstep/internal/staged"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/store"
)

const (
	defaultTimeout = 10 * time.Minute
	closePatience  = 2 * time.Second
	textBytes      = 320 // room for a host's name and a port
)

// Bootstrap starts MPI, which can happen once in a process, and returns c with the Rank, Size, LocalRank, Store and
// Backend of the whole job, ready for [pg.New]. Rank 0 serves the store, under a fresh secret that travels over MPI.
// All ranks call it; package launch does so for most programs. ctx and c.Timeout bound the start.
//
// Call release after closing all groups. It waits up to c.Timeout for the other ranks to do so, and finalizes MPI.
// If a group has failed on any rank it does neither, so that the process can exit and the launcher end the job.
func (m Connector) Bootstrap(ctx context.Context, c pg.Config) (_ pg.Config, release func() error, _ error) {
	if err := staged.Refuse(c, m.Name()); err != nil {
		return c, nil, err
	}
	lib, err := load(m.Library)
	if err != nil {
		return c, nil, err
	}
	j := &job{timeout: cmp.Or(c.Timeout, defaultTimeout)}
	ctx, cancel := context.WithTimeout(ctx, j.timeout)
	defer cancel()
	if j.world, err = start(ctx, lib); err != nil {
		return c, nil, fmt.Errorf("mpi: %w", err)
	}
	if c.LocalRank, err = j.openStore(ctx, c); err != nil {
		return c, nil, errors.Join(fmt.Errorf("mpi: opening the store on rank %d: %w", j.rank, err), j.closeStore(), j.stop(false))
	}
	m.world = j.world
	c.Rank, c.Size, c.Store, c.Backend = j.rank, j.size, store.WithPrefix(j.client, "job"), m
	return c, sync.OnceValue(j.release), nil
}

// job is a world with the store that its ranks share.
type job struct {
	*world
	timeout time.Duration
	server  *store.Server // on rank 0
	client  *store.Client
}

func (j *job) openStore(ctx context.Context, c pg.Config) (localRank int, _ error) {
	host, err := os.Hostname()
	if err != nil {
		return 0, err
	}
	hosts, err := j.exchange(ctx, pg.KindAllGather, host)
	if err != nil {
		return 0, err
	}
	var address string
	trust := store.TCPConfig{Secret: rand.Text(), TLS: c.TLS}
	if j.rank == 0 {
		listen, dial := storeHosts(hosts, c.Address, os.Getenv("MASTER_ADDR"))
		if j.server, err = store.Listen(net.JoinHostPort(listen, "0"), trust); err != nil {
			return 0, err
		}
		_, port, _ := net.SplitHostPort(j.server.Addr().String())
		address = net.JoinHostPort(dial, port)
	}
	for _, text := range []*string{&address, &trust.Secret} {
		told, err := j.exchange(ctx, pg.KindBroadcast, *text)
		if err != nil {
			return 0, err
		}
		*text = told[0]
	}
	for _, other := range hosts[:j.rank] {
		if other == host {
			localRank++
		}
	}
	if j.client, err = store.Dial(ctx, address, trust); err != nil {
		return 0, err
	}
	// MPI may hold back what it has accepted until it is called again, so no rank leaves before all have the secret.
	_, err = j.exchange(ctx, pg.KindAllGather, "")
	return localRank, err
}

// storeHosts returns where rank 0 listens, and where it tells the others to dial.
func storeHosts(hosts []string, chosen netip.Addr, master string) (listen, dial string) {
	switch {
	case !slices.ContainsFunc(hosts, func(host string) bool { return host != hosts[0] }):
		return "127.0.0.1", "127.0.0.1"
	case chosen.IsValid() && !chosen.IsUnspecified():
		return chosen.String(), chosen.String()
	}
	// On its own host the name often resolves to loopback, so it is no guide to where to listen.
	return "", cmp.Or(master, hosts[0])
}

func (j *job) everyone() *communicator {
	return &communicator{world: j.world, comm: j.lib.world, ranks: j.size}
}

// exchange returns every rank's text, or in a broadcast that of rank 0.
func (j *job) exchange(ctx context.Context, kind pg.Kind, own string) (texts []string, _ error) {
	if len(own) > textBytes {
		return nil, fmt.Errorf("a host's name has %d bytes, where at most %d are allowed", len(own), textBytes)
	}
	memory, err := native.Alloc((1 + j.size) * textBytes)
	if err != nil {
		return nil, err
	}
	clear(memory)
	copy(memory, own)
	t := staged.Transfer{Kind: kind, Type: pg.Uint8, In: memory[:textBytes], Out: memory[textBytes:]}
	if kind == pg.KindBroadcast {
		t.In, t.Out = nil, t.In
	}
	request, err := j.everyone().Start(t)
	if err == nil {
		err = native.Poll(ctx, request)
	}
	if err != nil {
		return nil, err // MPI keeps the memory
	}
	defer native.Free(memory)
	for text := range slices.Chunk(t.Out, textBytes) {
		texts = append(texts, cString(text))
	}
	return texts, nil
}

func (j *job) release() error {
	failed := j.failed.Load()
	apart := staged.LeaveTogether(j.client, j.size, failed, j.timeout, j.everyone().Progress)
	// Finalizing comes first, and waits for every rank, so that the store is there until all have read the verdict.
	err := errors.Join(j.stop(apart == nil), j.closeStore())
	if apart != nil && !failed { // a failure here has been reported already
		return errors.Join(fmt.Errorf("mpi: leaving without MPI_Finalize: %w", apart), err)
	}
	return err
}

// closeStore gives the other ranks a moment to read how the job ended.
func (j *job) closeStore() (err error) {
	if j.client != nil {
		err = j.client.Close()
	}
	if j.server != nil {
		ctx, cancel := context.WithTimeout(context.Background(), closePatience)
		defer cancel()
		_ = j.server.Shutdown(ctx) // it closes the server even if a rank stays
	}
	return err
}
