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
