// Package machine tells which CPUs this process may use.
package machine

import (
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// Quota returns how many CPUs' worth of time the process's control groups allow, or 0 if they set no limit.
func Quota() float64 { return quota(os.DirFS("/")) }

func quota(root fs.FS) (cpus float64) {
	fields := func(name ...string) []string {
		content, _ := fs.ReadFile(root, path.Join(name...)) // a file that is absent sets no limit
		return strings.Fields(string(content))
	}
	limit := func(values []string) {
		if len(values) != 2 {
			return
		}
		// "max" and -1 both mean no limit.
		allowed, _ := strconv.ParseFloat(values[0], 64)
		period, _ := strconv.ParseFloat(values[1], 64)
		if allowed > 0 && period > 0 && (cpus == 0 || allowed/period < cpus) {
			cpus = allowed / period
		}
	}
	for _, line := range fields("proc/self/cgroup") {
		parts := strings.SplitN(line, ":", 3)
		if len(parts) != 3 {
			continue
		}
		// A limit on any ancestor counts. In a container the mount's root is usually the process's own group.
		for dir, last := path.Clean("/"+parts[2]), ""; dir != last; dir, last = path.Dir(dir), dir {
			group := path.Join("sys/fs/cgroup", parts[1], dir)
			limit(fields(group, "cpu.max"))
			limit(append(fields(group, "cpu.cfs_quota_us"), fields(group, "cpu.cfs_period_us")...))
		}
	}
	return cpus
}
