// Package hookstate holds what a hook keeps for one model on one rank.
// Hooks see it as hooks.State; the rest is for the reducer that owns it.
package hookstate

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/pg"
)

// An Array is state that lasts from step to step.
type Array struct {
	Data    pg.Buffer
	PerRank bool
}

// Store is usable at its zero value, by one goroutine at a time.
type Store struct {
	arrays  map[string]Array
	scratch map[scratchKey]pg.Buffer

	diverged, averageDue bool

	undoable bool
	touched  map[string]bool
	before   map[string][]byte // kept between steps, for its memory
}

type scratchKey struct {
	name  string
	dtype pg.DType
}

// Array returns the named array, making it of zeros the first time.
func (s *Store) Array(name string, t pg.DType, n int, perRank bool) (pg.Buffer, error) {
	a, found := s.arrays[name]
	if !found {
		if perRank && t != pg.Float32 && t != pg.Float64 {
			return pg.Buffer{}, fmt.Errorf("hooks: %w: the state %q differs by rank, so it must be float32 or float64, not %v",
				pg.ErrInvalid, name, t)
		}
		data, err := pg.NewBuffer(t, n)
		if err != nil {
			return pg.Buffer{}, fmt.Errorf("hooks: the state %q: %w", name, err)
		}
		if a = (Array{data, perRank}); s.arrays == nil {
			s.arrays = map[string]Array{}
		}
		s.arrays[name] = a
	}
	if a.Data.DType() != t || a.Data.Len() != n || a.PerRank != perRank {
		return pg.Buffer{}, fmt.Errorf("hooks: %w: the state %q is %v (per rank: %t), not %v[%d] (per rank: %t); "+
			"was it saved with other settings?", pg.ErrInvalid, name, a.Data, a.PerRank, t, n, perRank)
	}
	if s.undoable && !s.touched[name] {
		s.touched[name], s.before[name] = true, append(s.before[name][:0], a.Data.Bytes()...)
	}
	return a.Data, nil
}

// Arrays returns the live arrays by name.
func (s *Store) Arrays() map[string]Array { return s.arrays }

// Replace drops all arrays for these.
func (s *Store) Replace(arrays map[string]Array) { s.arrays = arrays }

// Scratch returns memory from g.Alloc, which it calls only when the memory of that name and type is too small.
func (s *Store) Scratch(ctx context.Context, g *pg.Group, name string, t pg.DType, n int) (pg.Buffer, error) {
	key := scratchKey{name, t}
	held, found := s.scratch[key]
	if !found || held.Len() < n {
		if err := held.Free(); err != nil {
			return pg.Buffer{}, err
		}
		delete(s.scratch, key)
		var err error
		if held, err = g.Alloc(ctx, t, n); err != nil {
			return pg.Buffer{}, err
		}
		if s.scratch == nil {
			s.scratch = map[scratchKey]pg.Buffer{}
		}
		s.scratch[key] = held
	}
	return held.Slice(0, n)
}

// Diverged reports whether a hook has ever let the replicas differ on purpose.
func (s *Store) Diverged() bool { return s.diverged }

// Diverge records that the replicas differ on purpose.
func (s *Store) Diverge() { s.diverged = true }

// AverageDue reports whether the weights are to be averaged before the next pass.
func (s *Store) AverageDue() bool { return s.averageDue }

// SetAverageDue asks for the weights to be averaged, or records that they have been.
func (s *Store) SetAverageDue(due bool) { s.averageDue = due }

// Mark starts a step that Undo can take back.
func (s *Store) Mark() {
	if !s.undoable {
		s.undoable, s.touched, s.before = true, map[string]bool{}, map[string][]byte{}
	}
	clear(s.touched)
}

// Undo puts the arrays back as they were at Mark.
func (s *Store) Undo() {
	for name := range s.touched {
		copy(s.arrays[name].Data.Bytes(), s.before[name])
	}
	s.averageDue = false
}

// Free releases the scratch memory.
func (s *Store) Free() (err error) {
	for _, held := range s.scratch {
		err = errors.Join(err, held.Free())
	}
	clear(s.scratch)
	return err
}
