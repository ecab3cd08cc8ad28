package supervise

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/lockstep-go/lockstep/internal/jobenv"
	"github.com/lockstep-go/lockstep/pg/store"
)

const (
	heartbeat = 500 * time.Millisecond
	// A node that misses this many heartbeats in a row is lost.
	heartbeatsLost = 30
	storePatience  = heartbeat * heartbeatsLost
)

// A cluster is the supervisors of a job, who keep in touch through node 0's store.
type cluster struct {
	server *store.Server // on node 0
	client *store.Client
	// first holds each node's first rank, and then the size of the job.
	first []int

	stopBeating context.CancelFunc
	beating     sync.WaitGroup
	// cutOff is closed once the store no longer answers.
	cutOff chan struct{}
}

func (k *cluster) size() int { return k.first[len(k.first)-1] }

// meet waits for all nodes. It fills in c's address and secret for a job of one node.
func meet(ctx context.Context, c *Config) (_ *cluster, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	k := &cluster{cutOff: make(chan struct{}), stopBeating: func() {}}
	defer func() {
		if err != nil {
			k.leave()
		}
	}()
	if c.Nodes == 1 {
		c.Master, c.Trust.TLS = jobenv.Master{Host: "127.0.0.1"}, nil
		if c.Trust.Secret == "" {
			c.Trust.Secret = rand.Text()
		}
	}
	if c.Node == 0 {
		if k.server, err = c.Master.Serve(ctx, c.Trust, c.Nodes > 1); err != nil {
			return nil, err
		}
		c.Master.Port = k.server.Addr().(*net.TCPAddr).Port
	}
	if err := c.Master.CheckProtected(ctx, c.Trust, c.Nodes > 1); err != nil {
		return nil, err
	}
	if k.client, err = store.Dial(ctx, c.Master.String(), c.Trust); err != nil {
		return nil, err
	}
	if k.first, err = layOut(ctx, k.client, *c); err != nil {
		return nil, err
	}
	if c.MinRanks > k.size() {
		return nil, fmt.Errorf("at least %d ranks are to succeed, but the job has %d", c.MinRanks, k.size())
	}
	if c.Nodes > 1 {
		beats, stop := context.WithCancel(context.WithoutCancel(ctx))
		k.stopBeating = stop
		k.beating.Go(func() { k.beat(beats, c.Node) })
	}
	return k, nil
}

// layOut numbers the ranks node by node, and checks that the nodes were started alike.
func layOut(ctx context.Context, s store.Store, c Config) ([]int, error) {
	terms := fmt.Sprintf("-nodes %d -max-restarts %d -min-ranks %d", c.Nodes, c.MaxRestarts, c.MinRanks)
	// Node 0's terms are the job's: were it the one to fail, its store would go before the others could learn why.
	const termsKey = "supervisor/terms"
	if c.Node == 0 {
		if err := s.Set(ctx, termsKey, []byte(terms)); err != nil {
			return nil, err
		}
	}
	agreed, err := s.Get(ctx, termsKey)
	if err != nil {
		return nil, err
	}
	if string(agreed) != terms {
		return nil, fmt.Errorf("this node has %s, but node 0 has %s", terms, agreed)
	}
	claims, err := s.Add(ctx, fmt.Sprint("supervisor/claim/", c.Node), 1)
	if err != nil {
		return nil, err
	}
	if claims > 1 {
		return nil, fmt.Errorf("the job at %v has a node %d already: give each node its own -node-rank", c.Master, c.Node)
	}
	control, err := store.NewControl(s, c.Node, c.Nodes)
	if err != nil {
		return nil, err
	}
	counts, err := control.AllGather(ctx, "supervisor/procs", fmt.Append(nil, c.Procs))
	if missing, ok := errors.AsType[*store.MissingError](err); ok {
		return nil, fmt.Errorf("the nodes with -node-rank %v did not come: %w", missing.Ranks, missing.Err)
	} else if err != nil {
		return nil, err
	}
	first := []int{0}
	for node, count := range counts {
		var procs int
		if json.Unmarshal(count, &procs) != nil || procs < 1 || procs > MaxProcs || first[node]+procs > jobenv.MaxRanks {
			return nil, fmt.Errorf("cannot add %.20q ranks on node %d: a job has at most %d", count, node, jobenv.MaxRanks)
		}
		first = append(first, first[node]+procs)
	}
	return first, nil
}

// leave keeps the store up for a while, so that the other nodes can read how the job ended.
func (k *cluster) leave() {
	k.stopBeating()
	k.beating.Wait()
	if k.client != nil {
		k.client.Close()
	}
	if k.server == nil {
		return
	}
	if len(k.first) > 2 {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = k.server.Shutdown(ctx) // a node that is still there by then has been given up
	}
	k.server.Close()
}

func beatKey(node int) string { return fmt.Sprint("supervisor/beat/", node) }

func (k *cluster) beat(ctx context.Context, node int) {
	// Misses are counted, not timed, so that being suspended is not mistaken for being cut off.
	for missed := 0; tick(ctx, heartbeat); {
		call, cancel := context.WithTimeout(ctx, storePatience/3)
		_, err := k.client.Add(call, beatKey(node), 1)
		cancel()
		if missed++; err == nil {
			missed = 0
		} else if missed == 3 {
			close(k.cutOff)
			return
		}
	}
}

func tick(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// watchNodes runs on node 0, and ends the ranks of each node whose supervisor has fallen silent.
func (k *cluster) watchNodes(ctx context.Context, j journal, every time.Duration) {
	beats, missed := make([]int64, j.nodes), make([]int, j.nodes)
	for j.nodes > 1 && tick(ctx, every) {
		for node := 1; node < j.nodes; node++ {
			if count, err := k.client.Add(ctx, beatKey(node), 0); err == nil && count != beats[node] {
				beats[node], missed[node] = count, 0
			} else if missed[node]++; missed[node] == heartbeatsLost {
				for rank := k.first[node]; rank < k.first[node+1]; rank++ {
					j.publish(ctx, lostWithNode(rank, node))
				}
			}
		}
	}
}
