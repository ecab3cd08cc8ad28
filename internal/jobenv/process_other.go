//go:build !linux

package jobenv

import "os"

func parentCPUs() int { return 0 }

// starter returns the id of the process that started this host's ranks.
func starter(string) int { return os.Getppid() }
