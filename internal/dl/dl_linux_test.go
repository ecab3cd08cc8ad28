//go:build amd64 || arm64

package dl_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/internal/dl"
)

const (
	libc     = "libc.so.6"
	libm     = "libm.so.6"
	absent   = "liblockstep-absent.so"
	variable = "LOCKSTEP_TEST_LIBRARY"
)

func TestOpenPrefersPathThenVariableThenNames(t *testing.T) {
	opened := func(s dl.Search) string {
		library, err := dl.Open(s)
		require.NoError(t, err)
		return library.Name()
	}
	s := dl.Search{What: "C", Env: variable, Names: []string{absent, libc, libm}}
	assert.Equal(t, libc, opened(s))
	t.Setenv(variable, libm)
	assert.Equal(t, libm, opened(s))
	s.Path = libc
	assert.Equal(t, libc, opened(s))
}

func TestErrorSaysWhatWasTriedAndWhatToDo(t *testing.T) {
	_, err := dl.Open(dl.Search{What: "Absent", Env: variable, Names: []string{absent, absent + ".1"}})
	require.ErrorIs(t, err, dl.ErrNotFound)
	for _, part := range []string{"Absent", `"` + absent + `"`, absent + ".1", "No such file", "set " + variable} {
		assert.ErrorContains(t, err, part)
	}
}

func TestConcurrentFailuresKeepTheirOwnMessages(t *testing.T) {
	var loaders sync.WaitGroup
	for i := range 32 {
		loaders.Go(func() {
			name := fmt.Sprint(absent, ".", i)
			for range 30 {
				_, err := dl.Open(dl.Search{What: "Absent", Path: name})
				assert.ErrorContains(t, err, `"`+name+`" (cannot open shared object file`)
			}
		})
	}
	loaders.Wait()
}

func TestUsersChoiceHasNoFallback(t *testing.T) {
	_, err := dl.Open(dl.Search{What: "C", Path: absent, Names: []string{libc}})
	require.ErrorIs(t, err, dl.ErrNotFound)
	t.Setenv(variable, absent)
	_, err = dl.Open(dl.Search{What: "C", Env: variable, Names: []string{libc}})
	assert.ErrorContains(t, err, "unset "+variable)
}

func TestCheckPassesOverLibraries(t *testing.T) {
	s := dl.Search{What: "maths", Names: []string{libc, libm}, Check: func(l *dl.Library) error {
		if l.Name() == libc {
			return errors.New("too old")
		}
		return nil
	}}
	library, err := dl.Open(s)
	require.NoError(t, err)
	assert.Equal(t, libm, library.Name())
	s.Names = s.Names[:1]
	_, err = dl.Open(s)
	assert.ErrorContains(t, err, "too old")
}

func TestBind(t *testing.T) {
	library, err := dl.Open(dl.Search{What: "maths", Names: []string{libm}, Global: true})
	require.NoError(t, err)
	var pow func(x, y float64) float64
	require.ErrorIs(t, library.Bind(&pow, "no_such_function"), dl.ErrNotFound)
	assert.Nil(t, pow)
	require.NoError(t, library.Bind(&pow, "pow"))
	assert.Equal(t, 1024.0, pow(2, 10))

	assert.ErrorContains(t, library.Bind(new(int), "pow"), "binding pow")
	assert.ErrorContains(t, library.Bind(new(func(chan int)), "pow"), "binding pow")
}
