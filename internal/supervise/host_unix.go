//go:build unix

package supervise

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep-go/lockstep/internal/jobenv"
)

func relayedSignals() []os.Signal {
	return []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGCONT}
}

// followSuit suspends the supervisor along with its ranks, as a shell expects after Ctrl-Z.
func followSuit(sig os.Signal) {
	if sig == unix.SIGTSTP {
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	}
}

// A host starts processes that do not outlive the supervisor, even one that gets SIGKILL. Each rank leads a process
// group, and three things end it then: a sweeper kills the groups, a rank that has joined watches its lifeline, and on
// Linux the kernel kills the ranks themselves.
type host struct {
	lifeline, lifelineHeld *os.File

	mu      sync.Mutex
	groups  map[int]bool
	sweeper io.WriteCloser // nil where there is no shell
	swept   *os.File
}

// sweeperScript keeps the last line of its input, which lists process groups, and kills them when the input ends.
// It detaches, so that the supervisor's children are exactly the ranks.
const sweeperScript = `exec 3<&0; (trap '' HUP INT QUIT TERM
while read -r line; do groups=$line; done <&3; [ -z "$groups" ] || kill -s KILL -- $groups) &`

func newHost() (h *host, err error) {
	h = &host{groups: map[int]bool{}}
	if h.lifeline, h.lifelineHeld, err = os.Pipe(); err != nil {
		return nil, err
	}
	if err := h.startSweeper(); err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

func (h *host) startSweeper() error {
	input, orders, err := os.Pipe()
	if err != nil {
		return err
	}
	defer input.Close()
	swept, output, err := os.Pipe()
	if err != nil {
		orders.Close()
		return err
	}
	defer output.Close()
	shell := exec.Command("/bin/sh", "-c", sweeperScript)
	shell.Env, shell.Dir, shell.Stdin, shell.Stdout = []string{}, "/", input, output
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if shell.Run() == nil {
		h.sweeper, h.swept = orders, swept
		return nil
	}
	orders.Close()
	return swept.Close()
}

func (h *host) close() {
	h.lifeline.Close()
	h.lifelineHeld.Close()
	if h.sweeper != nil {
		h.sweeper.Close()
		_ = h.swept.SetReadDeadline(time.Now().Add(5 * time.Second)) // it has nothing left to do, but may be stopped
		_, _ = io.Copy(io.Discard, h.swept)                          // which ends when the sweeper does
		h.swept.Close()
	}
}

// track tells the sweeper of a group, or to forget one, whose number may soon be another's.
func (h *host) track(group int, live bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.groups[group] = live; !live {
		delete(h.groups, group)
	}
	var line []byte
	for group := range h.groups {
		line = fmt.Appendf(line, "-%d ", group)
	}
	if h.sweeper != nil {
		_, _ = h.sweeper.Write(append(line, '\n')) // if it was killed, the other two means remain
	}
}

func (h *host) start(cmd *exec.Cmd) (family, error) {
	cmd.ExtraFiles = []*os.File{h.lifeline}
	cmd.Env = append(cmd.Env, jobenv.LifelineVariable+"="+pipeIdentity(int(h.lifeline.Fd())))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	if err := cmd.Start(); err != nil {
		return family{}, err
	}
	h.track(cmd.Process.Pid, true)
	return family{h, cmd.Process.Pid}, nil
}

// A family is a rank's process group.
type family struct {
	host  *host
	group int
}

func (f family) signal(sig os.Signal) {
	f.host.mu.Lock()
	defer f.host.mu.Unlock()
	if f.host.groups[f.group] {
		_ = unix.Kill(-f.group, sig.(syscall.Signal)) // it may be empty by now
	}
}

// resume lets a stopped rank act on a signal.
func (f family) resume() { f.signal(unix.SIGCONT) }

// bury kills what is left after the rank itself has ended.
func (f family) bury() {
	f.signal(unix.SIGKILL)
	f.host.track(f.group, false)
}

// readAtOnce reads what one of os.Pipe's pipes holds, whatever its deadline. The count is not positive if that is nothing.
func readAtOnce(pipe *os.File, b []byte) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), b) })
	}
	return n
}

const lifelineDescriptor = 3

func pipeIdentity(fd int) string {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFIFO {
		return "none"
	}
	return fmt.Sprint("pipe ", stat.Ino)
}

// WatchLifeline runs in a rank, and kills its process group if the supervisor dies before stop is called. identity is
// the value of jobenv.LifelineVariable. It does nothing if a program in between has closed the pipe.
func WatchLifeline(identity string) (stop func()) {
	if identity == "none" || identity != pipeIdentity(lifelineDescriptor) {
		return func() {}
	}
	// The lifeline blocks, for all who share it, so a read could not be called off.
	wake, waker, err := os.Pipe()
	if err != nil {
		return func() {}
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		defer wake.Close()
		pipes := []unix.PollFd{{Fd: lifelineDescriptor, Events: unix.POLLIN}, {Fd: int32(wake.Fd()), Events: unix.POLLIN}}
		for pipes[0].Revents|pipes[1].Revents == 0 {
			_, _ = unix.Poll(pipes, -1) // interrupted by every signal
		}
		if pipes[0].Revents&(unix.POLLIN|unix.POLLHUP) != 0 {
			_ = unix.Kill(0, unix.SIGKILL)
		}
	})
	return func() { waker.Close(); watcher.Wait() }
}
