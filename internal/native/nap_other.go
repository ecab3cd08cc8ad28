//go:build !linux

package native

import "time"

func nap(d time.Duration) { time.Sleep(d) }

func yield() {}
