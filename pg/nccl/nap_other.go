//go:build !linux

package nccl

import "time"

func nap(d time.Duration) { time.Sleep(d) }
