package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRunExplainsMisuse(t *testing.T) {
	for args, want := range map[string]struct {
		status int
		text   string
	}{
		"":                                  {2, "usage: lockstep COMMAND"},
		"rum":                               {2, `no command "rum"`},
		"run -h":                            {0, "-max-restarts"},
		"run -n 2":                          {2, "needs a program"},
		"run -n two go":                     {2, `invalid value "two"`},
		"run -master node0:0 go":            {2, "not HOST or HOST:PORT"},
		"run no-such-program":               {1, "no-such-program"},
		"run -n -1 go":                      {1, "cannot start -1 ranks"},
		"run -n 100000 go":                  {1, "from 1 to 1024"},
		"run -max-restarts -1 go":           {1, "restarts is negative"},
		"run -n 2 -min-ranks 3 go":          {1, "but the job has 2"},
		"run -master localhost go":          {1, "-master needs -nodes"},
		"run -node-rank 1 go":               {1, "-node-rank needs -nodes"},
		"run -nodes 2 -master localhost go": {1, "needs -node-rank"},
		"run -nodes 2 -node-rank 0 go":      {1, "needs -master"},

		"run -nodes 2 -node-rank 2 -master localhost go": {1, "no node 2 among 2"},
		"run -nodes 2 -node-rank 0 -master 0.0.0.0 go":   {1, "LOCKSTEP_INSECURE=1"},
		"run -nodes 2 -node-rank 1 -master 0.0.0.0 go":   {1, "LOCKSTEP_INSECURE=1"},
	} {
		var stdout, stderr strings.Builder
		require.Equal(t, want.status, dispatch(t.Context(), strings.Fields(args), &stdout, &stderr), args)
		require.Contains(t, stderr.String(), want.text, args)
		require.Empty(t, stdout.String(), args)
	}
}

func TestRunDoesNotIgnoreAnOuterLauncher(t *testing.T) {
	t.Setenv("JOB_COMPLETION_INDEX", "1")
	var stdout, stderr strings.Builder
	require.Equal(t, 1, dispatch(t.Context(), []string{"run", "-n", "1", "go", "version"}, &stdout, &stderr))
	require.Contains(t, stderr.String(), "WORLD_SIZE is not")

	require.Equal(t, 0, dispatch(t.Context(), []string{"run", "-n", "1", "-nodes", "1", "go", "version"}, &stdout, &stderr))
	require.Contains(t, stdout.String(), "[rank 0] go version")
}
