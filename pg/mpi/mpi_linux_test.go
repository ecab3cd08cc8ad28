//go:build amd64 || arm64

package mpi_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/internal/peertest"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/mpi"
	"github.com/lockstep-go/lockstep/pg/store"
)

// An installation is a launcher below LOCKSTEP_PEERS, with settings that keep its ranks on this host.
type installation struct {
	name, mpirun string
	library      string // empty to find it from the launcher
	flags, env   []string
}

func openMPI(transport string) installation {
	return installation{name: "Open MPI over " + transport, mpirun: "torch/bin/mpirun", flags: []string{
		"--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
		"--mca", "pml", "ob1", "--mca", "btl", "self," + transport, "--mca", "btl_tcp_if_include", "lo",
	}}
}

func mpich() installation {
	return installation{
		name: "MPICH", mpirun: "mpich/bin/mpirun", flags: []string{"-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-launcher", "fork"},
		env: []string{"UCX_TLS=self,sm", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"},
	}
}

func standardABI() installation {
	abi := mpich()
	abi.name, abi.library = "standard ABI", "mpich/lib/libmpi_abi.so.1"
	return abi
}

// run plays a role on size ranks and returns their output. The job must end by itself.
func (i installation) run(t testing.TB, size int, role string, env ...string) (string, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	mpirun := peertest.Need(t, i.mpirun)
	job := exec.CommandContext(ctx, mpirun, slices.Concat(i.flags, []string{"-n", strconv.Itoa(size), os.Args[0]})...)
	job.Env = slices.Concat(os.Environ(), i.env, env, []string{
		roleVariable + "=" + role, "PATH=" + filepath.Dir(mpirun) + ":" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0",
	})
	if i.library != "" {
		job.Env = append(job.Env, "LOCKSTEP_MPI_LIBRARY="+peertest.Need(t, i.library))
	}
	job.Cancel, job.WaitDelay = func() error { return job.Process.Signal(syscall.SIGTERM) }, 10*time.Second
	output, err := job.CombinedOutput()
	require.NoError(t, ctx.Err(), "the job hung:\n%s", output)
	return string(output), err
}

func (i installation) mustPass(t testing.TB, size int, role string, env ...string) string {
	t.Helper()
	output, err := i.run(t, size, role, env...)
	require.NoError(t, err, output)
	require.Equal(t, size, strings.Count(output, "passed"), output)
	return output
}

func forEach(t *testing.T, test func(*testing.T, installation), installations ...installation) {
	for _, i := range installations {
		t.Run(i.name, func(t *testing.T) { test(t, i) })
	}
}

func TestConformance(t *testing.T) {
	forEach(t, func(t *testing.T, i installation) { i.mustPass(t, 3, "conform") }, openMPI("sm"), mpich(), standardABI())
	forEach(t, func(t *testing.T, i installation) { i.mustPass(t, 4, "conform") }, openMPI("tcp"))
}

func TestOneRank(t *testing.T) { mpich().mustPass(t, 1, "conform") }

func TestCountsBeyond32Bits(t *testing.T) { openMPI("sm").mustPass(t, 2, "huge") }

func TestFailuresReachEveryRank(t *testing.T) {
	forEach(t, func(t *testing.T, i installation) {
		output, _ := i.run(t, 3, "fail") // whether a job that was not finalized has failed is for the launcher to say
		assert.Equal(t, 3, strings.Count(output, "every failure arrived"), output)
		assert.NotContains(t, output, "failed:")
	}, openMPI("sm"), mpich())
}

func TestAFailedJobExits(t *testing.T) {
	forEach(t, func(t *testing.T, i installation) {
		for role, told := range map[string]string{"stall": "timeout: rank 0 waited 200ms", "leave": "peer lost: rank 0 closed the group"} {
			output, err := i.run(t, 2, role)
			assert.Error(t, err, output)
			assert.Contains(t, output, told)
		}
	}, openMPI("sm"), mpich())
}

func TestAnotherLaunchersLibraryIsRefused(t *testing.T) {
	wrong := mpich()
	wrong.library, wrong.env = "torch/lib/libmpi.so.40", []string{"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self"}
	output, err := wrong.run(t, 2, "conform")
	assert.Error(t, err, output)
	assert.Regexp(t, `PMI_SIZE is "2", but Open MPI .* finds a job of size 1`, output)
}

func TestRefusals(t *testing.T) {
	_, err := pg.New(t.Context(), pg.Config{Size: 1, Store: store.NewMemory(), Backend: mpi.Connector{}, RankOrder: true})
	assert.ErrorIs(t, err, pg.ErrUnsupported)
	_, err = pg.New(t.Context(), pg.Config{Size: 1, Store: store.NewMemory(), Backend: mpi.Connector{}})
	assert.ErrorContains(t, err, "MPI has not been started")
}

func TestVersion(t *testing.T) {
	t.Setenv("LOCKSTEP_MPI_LIBRARY", "/absent/libmpi.so")
	_, err := mpi.Connector{}.Version()
	assert.ErrorContains(t, err, "/absent/libmpi.so")
	assert.ErrorContains(t, err, "LOCKSTEP_MPI_LIBRARY")
	_, err = mpi.Connector{Library: "libm.so.6"}.Version()
	assert.ErrorContains(t, err, "not MPI 3.0 or later")

	version, err := mpi.Connector{Library: peertest.Need(t, "torch/lib/libmpi.so.40")}.Version()
	require.NoError(t, err)
	assert.Regexp(t, `^Open MPI v[\d.]+ \(.*libmpi.so.40\)$`, version)
}
