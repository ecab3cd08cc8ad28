//go:build !linux

package jobenv

import "os"

// starter returns the id of the process that started this host's ranks.
func starter(string) int { return os.Getppid() }
