package hugepage

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPreferKeepsTheArrayAndItsNeighbours(t *testing.T) {
	all := make([]byte, 4*Size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(all)
	want := bytes.Clone(all)
	for _, part := range [][]byte{nil, all[1:100], all[Size+3 : 3*Size-5], all} {
		Prefer(part)
		require.True(t, bytes.Equal(want, all))
	}
}
