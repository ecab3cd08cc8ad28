//go:build !linux

package machine

import "runtime"

// CPUs returns the numbers of the CPUs that this process may run on.
func CPUs() (cpus []int) {
	for cpu := range runtime.NumCPU() {
		cpus = append(cpus, cpu)
	}
	return cpus
}
