package nccl

import (
	"time"

	"golang.org/x/sys/unix"
)

// nap sleeps in the kernel, because an idle Go process rounds its own timers up to a millisecond.
func nap(d time.Duration) {
	length := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&length, nil) // a signal only brings the next poll forward
}
