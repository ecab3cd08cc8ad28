//go:build !race

package shm_test

import "testing"

func TestBuffersOverTwoGiB(t *testing.T) {
	needGigabytes(t)
	onProcesses(t, "2 GiB", 2)
}
