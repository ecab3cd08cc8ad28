package supervise

import (
	"bytes"
	"context"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func shell(ctx context.Context, c Config, script string) (stdout, stderr string, err error) {
	var out, errOut bytes.Buffer
	c.Path, c.Args, c.Stderr = "/bin/sh", []string{"sh", "-c", script}, &errOut
	if c.Stdout == nil {
		c.Stdout = &out
	}
	err = Run(ctx, c)
	return out.String(), errOut.String(), err
}

func TestLinesAreLabelledWhole(t *testing.T) {
	stdout, stderr, err := shell(t.Context(), Config{Procs: 2, Label: true},
		`printf '%s of' $RANK; printf ' %s\n\n' $WORLD_SIZE; printf '100%%d' >&2`)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"[rank 0] 0 of 2\n", "[rank 0] \n", "[rank 1] 1 of 2\n", "[rank 1] \n"}, slices.Collect(strings.Lines(stdout)))
	require.ElementsMatch(t, []string{"[rank 0] 100%d\n", "[rank 1] 100%d\n"}, slices.Collect(strings.Lines(stderr)))
}

func TestNoOutputIsLost(t *testing.T) {
	for _, label := range []bool{false, true} {
		stdout, _, err := shell(t.Context(), Config{Procs: 1, Label: label}, `head -c 1000000 /dev/zero; exit 3`)
		require.Equal(t, 1000000, strings.Count(stdout, "\x00"))
		require.Equal(t, label, strings.Contains(stdout, "\n"))
		var failure *Failure
		require.ErrorAs(t, err, &failure)
		require.Equal(t, 3, failure.ExitCode())
		require.Less(t, len(err.Error()), 2*tailBytes)
	}
}

func TestADaemonThatKeepsThePipesDelaysNobody(t *testing.T) {
	// The chatty one ends by itself, when its pipe has no reader.
	stdout, _, err := shell(t.Context(), Config{Procs: 1},
		`setsid sh -c 'sleep 600 & echo $!; while echo chatter >&2; do sleep 0.1; done &'; exit`)
	require.NoError(t, err)
	daemon, err := strconv.Atoi(strings.TrimSpace(stdout))
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(daemon, syscall.SIGKILL))
}

func TestATetherKillsItsOwnGroupOnly(t *testing.T) {
	sleep := func(group int) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), "sleep", "60")
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group}
		require.NoError(t, cmd.Start())
		return cmd
	}
	leader, other := sleep(0), sleep(0)
	cut, err := tether(leader.Process.Pid)
	require.NoError(t, err)
	cutOther, err := tether(other.Process.Pid)
	require.NoError(t, err)
	defer cutOther()
	member := sleep(leader.Process.Pid)
	require.NoError(t, member.Process.Signal(syscall.SIGSTOP))

	cut()
	require.EqualError(t, leader.Wait(), "signal: killed")
	require.EqualError(t, member.Wait(), "signal: killed")
	require.NoError(t, other.Process.Signal(syscall.SIGTERM))
	require.EqualError(t, other.Wait(), "signal: terminated")
}

func TestEachJobGetsItsOwnSecret(t *testing.T) {
	secrets := func() []string {
		stdout, _, err := shell(t.Context(), Config{Procs: 2}, `echo "$MASTER_ADDR/$LOCKSTEP_SECRET"`)
		require.NoError(t, err)
		return strings.Fields(stdout)
	}
	first := secrets()
	require.Regexp(t, `^127\.0\.0\.1/\w{26,}$`, first[0])
	require.Equal(t, first[0], first[1])
	require.NotEqual(t, first, secrets())
}

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) { f(b); return len(b), nil }

func TestTheEndOfTheContextEndsTheRanks(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, stderr, err := shell(ctx, Config{Procs: 1, MaxRestarts: 3, Stdout: writerFunc(func([]byte) { cancel() })},
		`trap 'echo saved >&2; exit 0' TERM; sleep 600 & echo ready; wait`)
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, "saved\n", stderr)
}

func TestAProgramThatCannotStart(t *testing.T) {
	err := Run(t.Context(), Config{Path: t.TempDir(), Args: []string{"folder"}, Procs: 2, MaxRestarts: 3})
	require.ErrorContains(t, err, "rank 0 could not start")
}
