// Package checkpoint lets a training run outlive its processes.
//
// [Run] is all that most programs need. Its [Keeper] resumes from the newest checkpoint in a folder, saves every so
// many steps, saves and stops when any rank gets SIGTERM, and moves the run to the survivors when a rank is lost.
// [Save] and [Load] work on a single file, such as that of the best model so far, and [LoadWeights] needs no group.
//
// Only rank 0 touches the files, and a run can resume on any number of ranks. A checkpoint is one safetensors file
// that appears whole or not at all; docs/failures.md describes it. Every later release opens it.
package checkpoint

import (
	"errors"
	"fmt"

	"github.com/lockstep-go/lockstep/pg"
)

var (
	// ErrDamaged means that a file is malformed, or that a checksum in it is wrong.
	ErrDamaged = errors.New("damaged")
	// ErrIncompatible means that a file is of a newer format, is no checkpoint, or holds the state of something else.
	ErrIncompatible = errors.New("incompatible")
	// ErrStopped is how [Keeper.Step] says that a rank was asked to stop, and that the run has been saved if it has a Dir.
	ErrStopped = errors.New("checkpoint: stopped on request")
)

func errorf(class error, format string, args ...any) error {
	return fmt.Errorf("%w: %s", class, fmt.Sprintf(format, args...))
}

func invalidf(format string, args ...any) error { return errorf(pg.ErrInvalid, format, args...) }

// wrap marks an error as this package's, where it leaves the package.
func wrap(err error) error {
	if err != nil {
		return fmt.Errorf("checkpoint: %w", err)
	}
	return nil
}
