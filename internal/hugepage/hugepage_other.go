//go:build !linux

package hugepage

// Prefer does nothing on this system.
func Prefer[T byte | float32 | float64]([]T) {}
