package ucc

import (
	"fmt"
	"unsafe"

	"github.com/lockstep-go/lockstep/internal/dl"
	"github.com/lockstep-go/lockstep/internal/native"
)

// The oldest version on which the conformance suite has passed.
const (
	apiMajor = 1
	apiMinor = 3
)

// library is a loaded UCC.
type library struct {
	path, version string
	statusString  func(status int32) string

	getVersion, libConfigRead, libConfigRelease, initVersion, finalize                      native.Func
	contextConfigRead, contextConfigRelease, contextCreate, contextProgress, contextDestroy native.Func
	teamCreatePost, teamCreateTest, teamDestroy                                             native.Func
	collectiveInit, collectivePost, collectiveFinalize                                      native.Func
}

func load(path string) (*library, error) {
	l := new(library)
	err := native.KeepSignals(func() error {
		_, err := dl.Open(dl.Search{What: "UCC", Path: path, Env: "LOCKSTEP_UCC_LIBRARY", Names: []string{"libucc.so.1"}, Global: true, Check: l.bind})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("ucc: %w", err)
	}
	return l, nil
}

func (l *library) bind(loaded *dl.Library) error {
	err := native.Resolve(loaded, map[string]*native.Func{
		"ucc_get_version": &l.getVersion, "ucc_lib_config_read": &l.libConfigRead, "ucc_lib_config_release": &l.libConfigRelease,
		"ucc_init_version": &l.initVersion, "ucc_finalize": &l.finalize, "ucc_context_config_read": &l.contextConfigRead,
		"ucc_context_config_release": &l.contextConfigRelease, "ucc_context_create": &l.contextCreate,
		"ucc_context_progress": &l.contextProgress, "ucc_context_destroy": &l.contextDestroy,
		"ucc_team_create_post": &l.teamCreatePost, "ucc_team_create_test": &l.teamCreateTest, "ucc_team_destroy": &l.teamDestroy,
		"ucc_collective_init": &l.collectiveInit, "ucc_collective_post": &l.collectivePost, "ucc_collective_finalize": &l.collectiveFinalize,
	})
	if err != nil {
		return err
	}
	var major, minor, patch uint32
	l.getVersion.Call(uintptr(unsafe.Pointer(&major)), uintptr(unsafe.Pointer(&minor)), uintptr(unsafe.Pointer(&patch)))
	l.path, l.version = loaded.Name(), fmt.Sprintf("%d.%d.%d", major, minor, patch)
	if major != apiMajor || minor < apiMinor {
		return fmt.Errorf("version %s, where %d.%d or a later %[2]d.x is needed", l.version, apiMajor, apiMinor)
	}
	return loaded.Bind(&l.statusString, "ucc_status_string")
}

// check turns a negative status into an error.
func (l *library) check(doing string, status int32) error {
	if status >= statusOK {
		return nil
	}
	return fmt.Errorf("UCC: %s: %s", doing, l.statusString(status))
}
