package jobenv

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// starter returns the id of the process that started this host's ranks. The socket that it passed down tells that
// even through a wrapper such as go run.
func starter(socket string) int {
	if fd, err := strconv.Atoi(socket); err == nil {
		if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && peer.Pid > 0 && int(peer.Pid) != os.Getpid() {
			return int(peer.Pid)
		}
	}
	return os.Getppid()
}
