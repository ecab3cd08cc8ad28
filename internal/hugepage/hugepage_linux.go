package hugepage

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Prefer asks for huge pages under data, and under its neighbours as far as those pages reach. It changes no contents,
// and does nothing for a small array, or where the kernel is older than 6.1 or has no huge page to spare.
func Prefer[T byte | float32 | float64](data []T) {
	start, size := uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data))*unsafe.Sizeof(T(0))
	if size < Size/2 {
		return
	}
	for at := start &^ (Size - 1); at < start+size; at += Size {
		// The kernel collapses only a range that has a page.
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, max(at, start)&^uintptr(os.Getpagesize()-1), 1, unix.MADV_POPULATE_WRITE)
		// The range at either end may fail, as it can cross into another mapping.
		if _, _, errno := unix.Syscall(unix.SYS_MADVISE, at, Size, unix.MADV_COLLAPSE); errno != 0 && at >= start {
			return
		}
	}
}
