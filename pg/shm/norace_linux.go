//go:build !race

package shm

// spinLoads is how often a waiter looks between two readings of the clock.
const spinLoads = 512

func raceRelease() {}
func raceAcquire() {}
