package machine

import (
	"os"

	"golang.org/x/sys/unix"
)

// CPUs returns the numbers of the CPUs that this process may run on, or nil if the system does not say.
func CPUs() []int { return affinity(0) }

// ParentCPUs is CPUs for the process that started this one.
func ParentCPUs() []int { return affinity(os.Getppid()) }

func affinity(pid int) (cpus []int) {
	var set unix.CPUSet
	if unix.SchedGetaffinity(pid, &set) != nil {
		return nil
	}
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
