//go:build !unix

package store

import "os"

// openPrivate leaves access to the folder's own rules, since there are no permission bits to check.
func openPrivate(path string, flag int) (*os.File, error) {
	return os.OpenFile(path, flag|os.O_RDWR, 0o600)
}
