package blas

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/lockstep-go/lockstep/internal/jobenv"
)

// cpuShare is the number of threads that this process may compute on.
func cpuShare() (int, error) {
	if threads, err := leadingCount("OMP_NUM_THREADS"); threads > 0 || err != nil {
		return threads, err
	}
	job, _ := jobenv.Env(os.Getenv).Job() // a faulty environment is for package launch to refuse
	return min(job.CPUShare(), runtime.GOMAXPROCS(0)), nil
}

// leadingCount reads the first number of a variable, which OpenMP writes like "4,2". It is 0 if the variable is unset.
func leadingCount(variable string) (int, error) {
	value := os.Getenv(variable)
	if value == "" {
		return 0, nil
	}
	first, _, _ := strings.Cut(value, ",")
	count, err := strconv.ParseInt(strings.TrimSpace(first), 10, 32)
	if err != nil || count < 1 {
		return 0, fmt.Errorf("%s is %q, but must be a positive number", variable, value)
	}
	return int(count), nil
}

// suggestThreads sets the variables that libraries read as they start. That is the only way to limit Accelerate, and
// the only one that reaches every thread of an OpenMP build. They are unset again, or ranks that this process starts
// would each take its whole share.
func suggestThreads(threads int) (undo func()) {
	var set []string
	for _, variable := range []string{"OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"} {
		if os.Getenv(variable) == "" && os.Setenv(variable, strconv.Itoa(threads)) == nil {
			set = append(set, variable)
		}
	}
	return func() {
		for _, variable := range set {
			_ = os.Unsetenv(variable)
		}
	}
}
