//go:build unix

package store

import (
	"fmt"
	"os"
	"syscall"
)

// openPrivate opens a regular file that no other user can read or write, and follows no link to it.
func openPrivate(path string, flag int) (*os.File, error) {
	file, err := os.OpenFile(path, flag|os.O_RDWR|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	switch {
	case err != nil:
	case !info.Mode().IsRegular():
		err = fmt.Errorf("%s is not a regular file", path)
	case int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		err = fmt.Errorf("%s belongs to another user", path)
	case info.Mode().Perm()&0o077 != 0:
		err = fmt.Errorf("%s is open to other users (mode %#o): remove it, or make it 0600", path, info.Mode().Perm())
	default:
		return file, nil
	}
	file.Close()
	return nil, err
}
