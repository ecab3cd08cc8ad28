package supervise

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// dieWithParent covers a rank from its birth, before it can be tethered.
func dieWithParent(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGKILL }

// tether has the kernel kill a process group when cut is called or this process ends, however it does.
//
// It is a pipe of which this process holds both ends. Whichever closes first, the other raises its signal for
// asynchronous input and output, which is set to be SIGKILL for that group. The kernel remembers the group itself and
// not its number, so a later group with that number is safe.
func tether(group int) (cut func(), err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	for _, end := range ends {
		// The owner comes last, so that nothing is raised meanwhile. A sandbox that lacks these leaves the lifeline.
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETFL, unix.O_ASYNC)
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETSIG, int(unix.SIGKILL))
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETOWN, -group)
	}
	return func() { _, _ = unix.Close(ends[0]), unix.Close(ends[1]) }, nil
}
