package jobenv

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// UsableCPUs returns how many CPUs this process can keep busy, given its affinity and its cgroups' quotas.
func UsableCPUs() int { return min(runtime.NumCPU(), quota(os.DirFS("/"))) }

// CPUShare returns this rank's part of the CPUs that the job has on this host.
func (j Job) CPUShare() int {
	own, pool := runtime.NumCPU(), runtime.NumCPU()
	if j.Launcher == OpenMPI || j.Launcher == MPICH || j.Launcher == Slurm {
		// These may have bound the rank to its part already, which must not be divided again.
		pool = max(own, parentCPUs())
	}
	return share(own, min(pool, quota(os.DirFS("/"))), j.LocalSize)
}

func share(own, pool, ranks int) int { return max(1, min(own, pool/max(1, ranks))) }

// GoThreads is the GOMAXPROCS for a rank with that many CPUs. With one thread a hook seldom starts before the backward
// pass has ended.
func GoThreads(cpus int) int { return max(2, cpus) }

// ThreadLimits returns the variables that confine a rank to its share, leaving out those that the user has set.
func (e Env) ThreadLimits(cpus int) map[string]string {
	limits := map[string]string{}
	if e("GOMAXPROCS") == "" {
		limits["GOMAXPROCS"] = strconv.Itoa(GoThreads(cpus))
	}
	if e("OMP_NUM_THREADS") != "" { // the others would override it
		return limits
	}
	for _, name := range []string{"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"} {
		if e(name) == "" {
			limits[name] = strconv.Itoa(cpus)
		}
	}
	return limits
}

// quota returns the tightest CPU quota of this process's cgroups and their ancestors, in whole CPUs. The runtime knows
// a quota too, but never reports one below 2.
func quota(root fs.FS) int {
	cpus := math.MaxInt
	for line := range strings.Lines(fileText(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), "cpu") {
			continue
		}
		// In a container the group's own folder may be mounted as the root, where this walk ends.
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			folder := path.Join("sys/fs/cgroup", fields[1], group)
			limit := fileText(root, folder+"/cpu.max")
			if fields[1] != "" { // cgroup v1
				limit = fileText(root, folder+"/cpu.cfs_quota_us") + " " + fileText(root, folder+"/cpu.cfs_period_us")
			}
			var allowed, period int
			if _, err := fmt.Sscan(limit, &allowed, &period); err == nil && allowed > 0 && period > 0 {
				cpus = min(cpus, max(1, allowed/period))
			}
			if group == "/" {
				break
			}
		}
	}
	return cpus
}

func fileText(root fs.FS, name string) string {
	data, _ := fs.ReadFile(root, name) // a file that is not there sets no limit
	return string(data)
}
