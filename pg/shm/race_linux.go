//go:build race

package shm

import (
	"runtime"
	"unsafe"
)

// Each load is some hundred times slower here.
const spinLoads = 4

// The race detector cannot see into mapped memory. Without being told that collectives order goroutine ranks,
// it would report races in correct tests. Only raceClock's address is used.
var raceClock byte

func raceRelease() { runtime.RaceReleaseMerge(unsafe.Pointer(&raceClock)) }
func raceAcquire() { runtime.RaceAcquire(unsafe.Pointer(&raceClock)) }
