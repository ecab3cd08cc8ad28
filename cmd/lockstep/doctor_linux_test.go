package main

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The doctor loads native libraries and changes the environment, so it runs in processes of its own.
func TestDoctor(t *testing.T) {
	program := filepath.Join(t.TempDir(), "lockstep")
	output, err := exec.Command("go", "build", "-o", program, ".").CombinedOutput()
	require.NoError(t, err, "%s", output)

	output, err = exec.Command(program, "doctor").CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Regexp(t, `(?s)CPUs .*Shared memory  works.*No launcher`, string(output))

	output, err = exec.Command(program, "run", "-n", "3", program, "doctor", "-backend", "tcp").CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Regexp(t, `(?s)3 ranks over tcp.*Every rank reaches every other.*rank 0 and rank 2, within a host: latency`, string(output))
	assert.Equal(t, 1, strings.Count(string(output), "SIMD"), "a host is described once")

	halfSet := exec.Command(program, "doctor")
	halfSet.Env = append(halfSet.Environ(), "RANK=0")
	output, err = halfSet.CombinedOutput()
	assert.Error(t, err)
	assert.Regexp(t, `(?s)Interface .*cannot join the job: .*WORLD_SIZE`, string(output))
}
