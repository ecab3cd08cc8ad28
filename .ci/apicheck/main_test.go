package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const released = `package m

type Kind uint8

const (
	First Kind = iota
	Second
)

type Config struct {
	Size   int
	hidden int
}

func (c Config) Valid() bool { return true }

type Hook interface{ Run(Config) error }

func Of[T int | bool](s []T) Kind { return First }
`

func TestChanges(t *testing.T) {
	dir := t.TempDir()
	record := filepath.Join(dir, "api.txt")
	write := func(name, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	write("go.mod", "module example.com/m\n\ngo 1.26\n")
	write("m.go", released)
	require.ErrorIs(t, run(dir, record, false), os.ErrNotExist)
	require.NoError(t, run(dir, record, true))

	for _, c := range []struct{ from, to, want string }{
		{"func Of", "func of", "Of: removed"},
		{"\tSecond", "\tBetween\n\tSecond", "Second: value changed"},
		{"Size   int", "Size int64", "Config.Size: changed"},
		{"hidden int", "hidden []int", "old is comparable"},
		{"(c Config)", "(c *Config)", "Valid: removed"},
		{"error }", "error; Name() string }", "Hook.Name: added"},
	} {
		write("m.go", strings.Replace(released, c.from, c.to, 1))
		assert.ErrorContains(t, run(dir, record, false), c.want)
		assert.ErrorContains(t, run(dir, record, true), "must never break", c.want)
	}

	write("m.go", strings.Replace(released, "hidden int", "other bool", 1))
	assert.NoError(t, run(dir, record, false))

	write("m.go", released+"func Added() {}\n")
	assert.ErrorContains(t, run(dir, record, false), "run .ci/api record")
	assert.NoError(t, run(dir, record, true))
	assert.NoError(t, run(dir, record, false))

	write("m.go", released+"func Added() {}\ntype secret int\nfunc Leak() secret { return 0 }\n")
	assert.ErrorContains(t, run(dir, record, true), "cannot be recorded")
}
