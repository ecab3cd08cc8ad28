package supervise

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-go/lockstep/internal/jobenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestTheCauseIsFoundWhateverTheOrderOfExits(t *testing.T) {
	neighbour := exit{Rank: 0, Code: 1, Report: Report{Error: "lost", Noticed: "waited for rank 2", Blamed: []int{2}, Order: 1}}
	bystander := exit{Rank: 1, Code: 143, Abrupt: true, Asked: true}
	silent := exit{Rank: 1, Code: 1}
	for want, exits := range map[string][]exit{
		"rank 2 was killed":         {neighbour, silent, {Rank: 2, How: "was killed", Code: 137, Abrupt: true}},
		"rank 2 exited with 3":      {neighbour, bystander, {Rank: 2, How: "exited with 3", Code: 3}},
		"rank 2 failed: hid it":     {silent, {Rank: 2, Report: Report{Error: "hid it", Order: 1}}},
		"rank 2 failed: slow to go": {neighbour, {Rank: 2, Code: 143, Asked: true, Report: Report{Error: "slow to go"}}},
		"rank 2 failed: first": {
			{Rank: 0, Code: 1, Report: Report{Error: "second", Order: 2}},
			{Rank: 2, Code: 1, Report: Report{Error: "first", Order: 1}},
		},
		"rank 2 held up the job until it was ended: waited for rank 2": {neighbour, bystander, {Rank: 2, Code: 137, Abrupt: true, Asked: true}},
	} {
		failure := firstRealFailure(exits)
		require.EqualError(t, failure, want)
		require.NotZero(t, failure.ExitCode())
	}
}

func TestOutputThatOnlyRepeatsTheErrorIsLeftOut(t *testing.T) {
	for output, want := range map[string]string{
		"12:00:00 no data": "rank 0 failed: no data",
		"loading":          "rank 0 failed: no data\nlast output of rank 0:\n\tloading",
		"loading\nno data": "rank 0 failed: no data\nlast output of rank 0:\n\tloading\n\tno data",
	} {
		require.EqualError(t, &Failure{exit: exit{Report: Report{Error: "no data"}, Output: output}}, want)
	}
}

func freeMaster(t *testing.T) jobenv.Master {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return jobenv.Master{Host: "127.0.0.1", Port: listener.Addr().(*net.TCPAddr).Port}
}

func TestASilentNodeIsGivenUp(t *testing.T) {
	master := freeMaster(t)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		if second, err := meet(t.Context(), &Config{Nodes: 2, Node: 1, Procs: 2, Master: master, Timeout: time.Minute}); assert.NoError(t, err) {
			second.leave()
		}
	})
	first, err := meet(t.Context(), &Config{Nodes: 2, Procs: 1, Master: master, Timeout: time.Minute})
	require.NoError(t, err)
	defer first.leave()

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	j := first.newJournal(0)
	running.Go(func() { first.watchNodes(ctx, j, time.Millisecond) })
	var exits []exit
	j.follow(ctx, func(e exit) {
		if exits = append(exits, e); len(exits) == 2 {
			cancel()
		}
	})
	require.Equal(t, []exit{lostWithNode(1, 1), lostWithNode(2, 1)}, exits)
}

func TestNodesMustBeStartedAlike(t *testing.T) {
	master := freeMaster(t)
	ctx, cancel := context.WithCancel(t.Context())
	failures := make(chan error)
	for node := range 2 {
		go func() {
			failures <- Run(ctx, Config{Nodes: 2, Node: node, Procs: 1, Master: master, MaxRestarts: node, Stderr: io.Discard})
		}()
	}
	require.ErrorContains(t, <-failures, "but node 0 has -nodes 2 -max-restarts 0")
	cancel()
	require.Error(t, <-failures)
}
