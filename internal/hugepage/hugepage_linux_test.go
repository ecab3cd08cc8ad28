package hugepage

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestPreferTakesNoMemoryBeyondTheHugePagesItTouches(t *testing.T) {
	page := os.Getpagesize()
	if page != 4096 {
		t.Skip("huge pages have another size here")
	}
	all, err := unix.Mmap(-1, 0, 6*Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(all)) }()
	aligned := all[-uintptr(unsafe.Pointer(&all[0]))%Size:][:5*Size]

	Prefer(aligned[:Size/2-1])
	Prefer(aligned[2*Size-5 : 4*Size])
	resident := make([]byte, len(aligned)/page)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&aligned[0])), uintptr(len(aligned)), uintptr(unsafe.Pointer(&resident[0])))
	require.Zero(t, errno)
	for i, flags := range resident {
		if at := i * page; at < Size || at >= 4*Size {
			require.Zero(t, flags&1, "byte %d", at)
		}
	}
}
