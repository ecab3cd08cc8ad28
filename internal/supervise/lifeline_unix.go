//go:build unix

package supervise

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A lifeline is a pipe that every rank inherits, and that ends when the supervisor does.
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
