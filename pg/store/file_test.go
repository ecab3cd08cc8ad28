package store_test

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg/store"
)

// twoRecords returns the bytes of a store in which "first" and then "second" were set, and where the second starts.
func twoRecords(t *testing.T) ([]byte, int) {
	path := filepath.Join(t.TempDir(), "store")
	f := openFile(t, path)
	require.NoError(t, f.Set(t.Context(), "first", []byte("1")))
	before, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, f.Set(t.Context(), "second", []byte("2")))
	whole, err := os.ReadFile(path)
	require.NoError(t, err)
	return whole, len(before)
}

func TestFileSurvivesAWriterThatDied(t *testing.T) {
	whole, second := twoRecords(t)
	path := filepath.Join(t.TempDir(), "store")
	for cut := second; cut < len(whole); cut++ {
		require.NoError(t, os.WriteFile(path, whole[:cut], 0o600))
		require.NoError(t, openFile(t, path).Set(t.Context(), "z", nil))
		keys, err := openFile(t, path).List(t.Context())
		require.NoError(t, err)
		require.Equal(t, []string{"first", "z"}, keys)
	}
}

func TestFileDamageIsNamedAndLeftAlone(t *testing.T) {
	whole, second := twoRecords(t)
	path := filepath.Join(t.TempDir(), "store")
	refused := func(content []byte, want string) {
		require.NoError(t, os.WriteFile(path, content, 0o600))
		_, err := store.OpenFile(t.Context(), path)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, path)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, content, after)
	}
	for i := second; i < len(whole); i++ {
		whole[i] ^= 1
		refused(whole, "damaged")
		whole[i] ^= 1
	}
	refused([]byte("my notes"), "not a Lockstep store")
}

func TestFileReplacedInUse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	old := openFile(t, path)
	require.NoError(t, os.Remove(path))
	require.ErrorIs(t, old.Set(t.Context(), "k", nil), os.ErrNotExist)
	openFile(t, path)
	require.ErrorContains(t, old.Set(t.Context(), "k", nil), "replaced")
}

func TestFileIsPrivate(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no permission bits")
	}
	path := filepath.Join(t.TempDir(), "store")
	openFile(t, path)
	for _, name := range []string{path, path + ".lock"} {
		info, err := os.Stat(name)
		require.NoError(t, err)
		require.Equal(t, os.FileMode(0o600), info.Mode())
	}
	require.NoError(t, os.Symlink(path, path+".link"))
	_, err := store.OpenFile(t.Context(), path+".link")
	require.Error(t, err)

	require.NoError(t, os.Chmod(path, 0o644))
	_, err = store.OpenFile(t.Context(), path)
	require.ErrorContains(t, err, "open to other users")
}
