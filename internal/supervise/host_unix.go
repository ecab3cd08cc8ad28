//go:build unix

package supervise

import (
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"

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
// group. Linux then kills that group, and on any system a rank that has joined does so when its lifeline ends.
type host struct{ lifeline, lifelineHeld *os.File }

func newHost() (*host, error) {
	lifeline, held, err := os.Pipe()
	return &host{lifeline, held}, err
}

func (h *host) close() {
	h.lifeline.Close()
	h.lifelineHeld.Close()
}

func (h *host) start(cmd *exec.Cmd) (*family, error) {
	cmd.ExtraFiles = []*os.File{h.lifeline}
	cmd.Env = append(cmd.Env, jobenv.LifelineVariable+"="+pipeIdentity(int(h.lifeline.Fd())))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	f := &family{group: cmd.Process.Pid}
	var err error
	if f.cutTether, err = tether(f.group); err != nil {
		f.signal(unix.SIGKILL)
		_ = cmd.Wait() // which reports that signal
		return nil, err
	}
	return f, nil
}

// A family is a rank's process group.
type family struct {
	group     int
	cutTether func()
	buried    atomic.Bool // the group's number may be another's by now
}

func (f *family) signal(sig os.Signal) {
	if !f.buried.Load() {
		_ = unix.Kill(-f.group, sig.(syscall.Signal)) // it may be empty by now
	}
}

// resume lets a stopped rank act on a signal.
func (f *family) resume() { f.signal(unix.SIGCONT) }

// bury kills what is left after the rank itself has ended.
func (f *family) bury() {
	f.signal(unix.SIGKILL)
	f.buried.Store(true)
	f.cutTether()
}

// readAtOnce reads what one of os.Pipe's pipes holds, whatever its deadline. The count is not positive if that is nothing.
func readAtOnce(pipe *os.File, b []byte) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), b) })
	}
	return n
}
