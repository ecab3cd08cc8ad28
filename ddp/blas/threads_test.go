package blas

import (
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// onlyVariables sets the given NAME=value pairs, and clears every other variable that this package reads.
func onlyVariables(t testing.TB, pairs ...string) {
	for _, name := range []string{
		"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "GOMAXPROCS", "LOCKSTEP_BLAS",
		"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE",
	} {
		t.Setenv(name, "")
	}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv(name, value)
	}
}

func TestRanksDivideTheCPUs(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(12))
	for variables, want := range map[string]int{
		"":                                     12,
		"OMP_NUM_THREADS=5 LOCAL_WORLD_SIZE=4": 5,
		"OMP_NUM_THREADS=3,2":                  3,
		"LOCAL_WORLD_SIZE=4":                   3,
		"LOCAL_WORLD_SIZE=64":                  1,
		"OMPI_COMM_WORLD_LOCAL_SIZE=5":         2,
		"MPI_LOCALNRANKS=2":                    6,
		"SLURM_STEP_TASKS_PER_NODE=3(x2),2":    4,
		"LOCAL_WORLD_SIZE=6 SLURM_STEP_TASKS_PER_NODE=1": 2,
		"GOMAXPROCS=12 LOCAL_WORLD_SIZE=1":               min(12, runtime.NumCPU()),
	} {
		onlyVariables(t, strings.Fields(variables)...)
		got, err := cpuShare()
		require.NoError(t, err, variables)
		assert.Equal(t, want, got, variables)
	}
}

func TestMalformedCountIsNamed(t *testing.T) {
	for _, pair := range []string{"OMP_NUM_THREADS=many", "OMP_NUM_THREADS=0", "LOCAL_WORLD_SIZE=-2", "MPI_LOCALNRANKS=99999999999"} {
		onlyVariables(t, pair)
		_, err := UseNative()
		name, _, _ := strings.Cut(pair, "=")
		assert.ErrorContains(t, err, name)
	}
}
