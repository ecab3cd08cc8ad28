package launch

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lockstep-go/lockstep/internal/jobenv"
	"github.com/lockstep-go/lockstep/internal/machine"
)

func (p programs) testSuccess(t *testing.T) {
	cpus := jobenv.UsableCPUs()
	limits := func(ranks int) string {
		return fmt.Sprintf("go=%d omp=%d blas=%[2]d ", max(2, cpus/ranks), max(1, cpus/ranks))
	}
	output := start(t, p.worker, "-procs", "4").succeedsWith("sum 10\n", 4)
	require.Equal(t, 4, strings.Count(output, limits(4)), output)
	require.NotContains(t, output, "[rank")

	start(t, p.worker, "-procs", "0").succeedsWith(limits(cpus), cpus)
	start(t, "taskset", "-c", strconv.Itoa(machine.CPUs()[0]), p.worker, "-procs", "0").succeedsWith("rank 0 of 1: go=2 omp=1 ", 1)
	start(t, "GOMAXPROCS=5", "OMP_NUM_THREADS=3", p.worker).succeedsWith("go=5 omp=3 blas= ", 3)
	start(t, "LOCKSTEP_BACKEND=tcp", "LOCKSTEP_DEBUG=info", p.worker).succeedsWith(`"backend": "tcp"`, 3)
	start(t, p.lockstep, "run", "-n", "2", p.worker).succeedsWith("[rank 1] sum 3\n", 1)

	address := "MASTER_PORT=" + freePort(t)
	first := start(t, "RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", address, p.worker)
	start(t, "RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", address, p.worker).succeedsWith(limits(2), 1)
	first.succeedsWith("sum 3\n", 1)
}

// testUncountedHost has a pod's variables, which do not say how many ranks share the host.
func (p programs) testUncountedHost(t *testing.T) {
	env := []string{"WORLD_SIZE=2", "MASTER_ADDR=10.99.0.1", "LOCKSTEP_SECRET=sesame", "taskset", "-c", strconv.Itoa(machine.CPUs()[0])}
	const script = `JOB_COMPLETION_INDEX=1 "$0" & JOB_COMPLETION_INDEX=0 "$0" && wait $!`
	start(t, append(env, isolated(t, "sh", "-c", script, p.worker)...)...).succeedsWith("go=2 omp=1 blas=1 ", 2)
}

func (p programs) testCodeBeforeRun(t *testing.T) {
	start(t, p.worker, "-procs", "2", "-chdir", "testdata").succeedsWith("sum 3\n", 2)
	require.Contains(t, start(t, p.worker, "-procs", "1", "-clearenv").ends(1), "copies without end")
}

func (p programs) testFirstRealFailure(t *testing.T) {
	for fault, want := range map[string]string{
		"error": "rank 2 failed: out of cheese",
		"panic": "rank 2 failed: panic: out of cheese",
		"exit":  "rank 2 exited with status 7",
		"kill":  "rank 2 was ended by signal 9 (killed)",
		"leave": "rank 2 exited with status 0 while it was still needed",
		"stop":  "rank 2 held up the job",
	} {
		parallel(t, fault, func(t *testing.T) {
			output := start(t, p.worker, "-fault", fault, "-victim", "2").ends(1)
			ranks, verdict, _ := strings.Cut(output, "worker : launch: ")
			require.True(t, strings.HasPrefix(verdict, want), output)
			require.Contains(t, verdict, "last output of rank 2:")
			if fault != "panic" { // whose stack may fill the last lines
				require.Contains(t, verdict, "last words")
			}
			if fault == "error" || fault == "panic" {
				require.Regexp(t, "worker [01]: .*rank 2 gave up: .*out of cheese", ranks)
			}
		})
	}
	output := start(t, p.lockstep, "run", "-n", "2", "sh", "-c", `[ $RANK = 1 ] || exec "$0"`, p.worker).ends(1)
	require.Contains(t, output, "peer lost: rank 1 exited with status 0 before it had joined")
	require.Contains(t, start(t, p.lockstep, "run", "-n", "3", p.worker, "-fault", "exit").ends(7), "lockstep: rank 1 exited with status 7")
}

func (p programs) testRestarts(t *testing.T) {
	once := filepath.Join(t.TempDir(), "once")
	output := start(t, p.worker, "-max-restarts", "2", "-fault", "kill", "-once", once).succeedsWith("sum 6\n", 3)
	require.Contains(t, output, "restart 1 of 2")
	require.NotContains(t, output, "restart 2 of 2")

	output = start(t, p.lockstep, "run", "-n", "2", "-max-restarts", "2", p.worker, "-fault", "exit").ends(7)
	require.Equal(t, 3, strings.Count(output, "[rank 1] last words"), output)
	require.Contains(t, output, "after restart 2 of 2: rank 1 exited")
}

func (p programs) testSurvivors(t *testing.T) {
	for _, fault := range []string{"kill", "stop"} {
		parallel(t, fault, func(t *testing.T) {
			start(t, p.worker, "-min-ranks", "2", "-shrink", "-fault", fault, "-victim", "0").succeedsWith("sum 3\n", 2)
		})
	}
	output := start(t, p.lockstep, "run", "-n", "3", "-min-ranks", "2", p.worker, "-fault", "kill").ends(128 + 9)
	require.Contains(t, output, "carrying on with 2 of 3 ranks")
}

func (p programs) testSignals(t *testing.T) {
	hold := func(t *testing.T, how string, more ...string) *job {
		j := start(t, append([]string{p.worker, "-procs", "2", "-hold", how}, more...)...)
		j.await("holding", 2)
		return j
	}
	parallel(t, "ranks save", func(t *testing.T) {
		j := hold(t, "save")
		require.NoError(t, syscall.Kill(j.pids()[0], syscall.SIGSTOP))
		j.signal(syscall.SIGTERM)
		j.succeedsWith("saved", 2)
	})
	parallel(t, "no restart", func(t *testing.T) {
		j := hold(t, "plain", "-max-restarts", "1")
		j.signal(syscall.SIGTERM)
		require.Regexp(t, `stopped by a signal \(terminated\): rank . was ended by signal 15`, j.ends(1))
		require.NotContains(t, j.String(), "restart")
	})
	parallel(t, "grace runs out", func(t *testing.T) {
		j := hold(t, "deaf", "-grace", "50ms")
		j.signal(syscall.SIGTERM)
		require.Contains(t, j.ends(1), "was ended by signal 9")
	})
	parallel(t, "no grace at all", func(t *testing.T) {
		j := start(t, p.lockstep, "run", "-n", "1", "-grace", "0", "sh", "-c", "trap '' TERM; echo pid=$$; sleep 25")
		j.await("pid=", 1)
		j.signal(syscall.SIGTERM)
		j.ends(128 + 9)
	})
	parallel(t, "a second interrupt", func(t *testing.T) {
		j := start(t, "env", "--default-signal", p.lockstep, "run", "-n", "1", "-grace", "1h",
			"sh", "-c", "trap 'echo unmoved' INT; echo pid=$$; while :; do sleep 1; done")
		j.await("pid=", 1)
		j.signal(syscall.SIGINT)
		j.await("unmoved", 1)
		j.signal(syscall.SIGINT)
		j.ends(128 + 9)
	})
	parallel(t, "suspend and resume", func(t *testing.T) {
		j := hold(t, "save")
		j.signal(syscall.SIGTSTP)
		for _, pid := range append(j.pids(), j.cmd.Process.Pid) {
			j.awaitState(pid, func(state byte) bool { return state == 'T' })
		}
		j.signal(syscall.SIGCONT)
		for _, pid := range j.pids() {
			j.awaitState(pid, func(state byte) bool { return state != 'T' })
		}
		j.signal(syscall.SIGTERM)
		j.succeedsWith("saved", 2)
	})
}

func (p programs) testLauncherKilled(t *testing.T) {
	for _, args := range [][]string{
		{p.worker, "-procs", "2", "-hold", "deaf"},
		{p.lockstep, "run", "-n", "2", "sh", "-c", "trap '' HUP; echo pid=$$; sleep 300 & echo holding pid=$!; wait"},
	} {
		j := start(t, args...)
		j.await("holding", 2)
		require.NoError(t, syscall.Kill(j.pids()[0], syscall.SIGSTOP))
		j.signal(syscall.SIGKILL)
		j.ends(-1)
		require.Len(t, j.pids(), 4)
	}
}

// testLifeline stands in for a supervisor on a system where the pipe is all that tells of its death.
func (p programs) testLifeline(t *testing.T) {
	lifeline, held, err := os.Pipe()
	require.NoError(t, err)
	defer lifeline.Close()
	info, err := lifeline.Stat()
	require.NoError(t, err)
	identity := fmt.Sprint(jobenv.LifelineVariable, "=pipe ", info.Sys().(*syscall.Stat_t).Ino)
	j := prepare(t, identity, "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT="+freePort(t), p.worker, "-hold", "deaf")
	j.cmd.ExtraFiles, j.cmd.SysProcAttr = []*os.File{lifeline}, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, j.cmd.Start())
	j.await("holding", 1)
	require.NoError(t, held.Close())
	j.ends(-1)
}

func (p programs) testTerminal(t *testing.T) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	defer screen.Close()
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)

	j := prepare(t, "env", "--default-signal", p.worker, "-hold", "plain")
	j.cmd.Stdin, j.cmd.Stdout, j.cmd.Stderr = terminal, terminal, terminal
	j.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, j.cmd.Start())
	require.NoError(t, terminal.Close())
	var copying sync.WaitGroup
	copying.Go(func() { _, _ = io.Copy(j, screen) }) // which ends in an error once nobody has the terminal open
	j.await("holding", 3)
	_, err = screen.WriteString("\x03") // Ctrl-C
	require.NoError(t, err)
	copying.Wait()
	output := j.ends(1)
	require.Equal(t, 3, strings.Count(output, "terminal=true"), output)
	require.Regexp(t, `stopped by a signal \(interrupt\): rank . was ended by signal 2`, output)
}

func (p programs) testRefusals(t *testing.T) {
	for want, args := range map[string][]string{
		"only once":                         {p.worker, "-twice"},
		"WORLD_SIZE is set but RANK is not": {"WORLD_SIZE=2", p.worker},
		`LOCKSTEP_BACKEND is "gloo"`:        {"LOCKSTEP_BACKEND=gloo", p.worker},
		"MinRanks is 4, but the job has 3":  {p.worker, "-min-ranks", "4"},
	} {
		require.Equal(t, 1, strings.Count(start(t, args...).ends(1), want), want)
	}
}

func (p programs) testNodes(t *testing.T) {
	nodes := func(t *testing.T, args ...string) (first, second *job) {
		master := "127.0.0.1:" + freePort(t)
		node := func(rank, procs string) *job {
			return start(t, append([]string{"LOCKSTEP_SECRET=sesame", p.lockstep, "run",
				"-nodes", "2", "-node-rank", rank, "-master", master, "-n", procs}, args...)...)
		}
		second = node("1", "1")
		return node("0", "2"), second
	}
	parallel(t, "restart together", func(t *testing.T) {
		first, second := nodes(t, "-max-restarts", "1", p.worker, "-fault", "exit", "-victim", "2", "-once", filepath.Join(t.TempDir(), "once"))
		require.Contains(t, first.succeedsWith("sum 6\n", 2), "rank 2 exited with status 7")
		require.NotContains(t, second.succeedsWith("[rank 2] sum 6\n", 1), "sesame")
	})
	parallel(t, "all name the cause", func(t *testing.T) {
		first, second := nodes(t, p.worker, "-fault", "error", "-victim", "2")
		for _, node := range []*job{first, second} {
			require.Contains(t, node.ends(1), "lockstep: rank 2 failed: out of cheese")
		}
	})
	parallel(t, "node 0 is lost", func(t *testing.T) {
		first, second := nodes(t, p.worker, "-hold", "plain")
		first.await("holding", 2)
		second.await("holding", 1)
		first.signal(syscall.SIGKILL)
		first.ends(-1)
		require.Contains(t, second.ends(1), "rank 0 was lost with node 0")
	})
	parallel(t, "a rank that cannot start is not waited for", func(t *testing.T) {
		master, garbage := "127.0.0.1:"+freePort(t), filepath.Join(t.TempDir(), "garbage")
		require.NoError(t, os.WriteFile(garbage, []byte("no program"), 0o700))
		node := func(rank, program string) *job {
			return start(t, p.lockstep, "run", "-nodes", "2", "-node-rank", rank, "-master", master, "-n", "1", "-min-ranks", "1", program)
		}
		first := node("0", p.worker)
		first.await("node 0 of 2 is meeting the others at "+master, 1)
		node("1", garbage).ends(1)
		require.Regexp(t, "peer lost: rank 1 could not start .* before it had joined", first.ends(1))
	})
	parallel(t, "placed by srun", func(t *testing.T) {
		port := "MASTER_PORT=" + freePort(t)
		node := func(rank string) *job {
			return start(t, port, "SLURM_PROCID="+rank, "SLURM_NODEID="+rank, "SLURM_STEP_NUM_TASKS=2",
				"SLURM_STEP_TASKS_PER_NODE=1(x2)", "SLURM_STEP_NODELIST=127.0.0.[1-2]", p.lockstep, "run", "-n", "2", p.worker)
		}
		first := node("0")
		node("1").succeedsWith("[rank 3] sum 10\n", 1)
		first.succeedsWith("sum 10\n", 2)
	})
}
