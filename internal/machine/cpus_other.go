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

// ParentCPUs is CPUs for the process that started this one, of which these systems say nothing.
func ParentCPUs() []int { return nil }
