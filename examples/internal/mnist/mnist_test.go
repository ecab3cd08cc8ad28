package mnist

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const testLabels, testImages = "t10k-labels-idx1-ubyte", "t10k-images-idx3-ubyte"

func packed(t *testing.T, name string) []byte {
	data, err := sample.ReadFile("sample/" + name + ".gz")
	require.NoError(t, err)
	return data
}

func unpacked(t *testing.T, name string) []byte {
	r, err := gzip.NewReader(bytes.NewReader(packed(t, name)))
	require.NoError(t, err)
	data, err := io.ReadAll(r)
	require.NoError(t, err)
	return data
}

// folderWith holds the test set under both names, plain and gzipped, with one file replaced, or removed if data is nil.
func folderWith(t *testing.T, images []byte, name string, data []byte) string {
	dir := t.TempDir()
	files := map[string][]byte{
		"train-images.idx3-ubyte": images, "train-labels-idx1-ubyte.gz": packed(t, testLabels),
		testImages: images, testLabels: unpacked(t, testLabels),
	}
	files[name] = data
	for name, data := range files {
		if data != nil {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		}
	}
	return dir
}

func TestLoad(t *testing.T) {
	train, test, err := Load("")
	require.NoError(t, err)
	assert.Equal(t, []int{4000, 1000, 9, 0, 9, 2}, []int{train.Len(), test.Len(), train.Label(0), train.Label(1), test.Label(0), test.Label(1)})

	dir := folderWith(t, unpacked(t, testImages), "other", nil)
	require.NoError(t, os.Mkdir(filepath.Join(dir, "train-images-idx3-ubyte"), 0o700))
	first, second, err := Load(dir)
	require.NoError(t, err)
	assert.Equal(t, []Set{test, test}, []Set{first, second})
}

func TestBadFilesAreNamed(t *testing.T) {
	images, labels, zipped := unpacked(t, testImages), unpacked(t, testLabels), packed(t, testLabels)
	changed := func(data []byte, at int, to ...byte) []byte {
		data = bytes.Clone(data)
		copy(data[at:], to)
		return data
	}
	for reason, data := range map[string][]byte{
		"is missing":              nil,
		"reading its header":      {},
		"is not that of an IDX":   []byte(strings.Repeat("<html>", 9)),
		"does not fit the 1000":   labels[:500],
		"claims 4294967295 items": changed(labels, 4, 255, 255, 255, 255),
		"has label 77":            changed(labels, 20, 77),
		"has 999 labels":          changed(labels[:len(labels)-1], 7, 0xe7),
		"unexpected EOF":          zipped[:len(zipped)/2],
		"invalid checksum":        changed(zipped, len(zipped)-8, 1, 2, 3),
	} {
		dir := folderWith(t, images, testLabels, data)
		_, _, err := Load(dir)
		assert.ErrorContains(t, err, reason)
		assert.ErrorContains(t, err, filepath.Join(dir, testLabels))
	}
}
