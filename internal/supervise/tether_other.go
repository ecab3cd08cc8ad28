//go:build unix && !linux

package supervise

import "syscall"

// These systems cannot be asked to kill on the supervisor's behalf, which leaves it to each rank's lifeline.

func dieWithParent(*syscall.SysProcAttr) {}

func tether(int) (cut func(), err error) { return func() {}, nil }
