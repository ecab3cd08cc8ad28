package supervise

import (
	"errors"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

func relayedSignals() []os.Signal { return []os.Signal{os.Interrupt, syscall.SIGTERM} }

func followSuit(os.Signal) {}

// A host puts each rank in a job object, which Windows ends when the supervisor's handle closes, however that happens.
type host struct{}

func newHost() (*host, error) { return &host{}, nil }

func (*host) close() {}

func (*host) start(cmd *exec.Cmd) (*family, error) {
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	f := &family{sync.OnceFunc(func() { _ = windows.CloseHandle(job) }), cmd}
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	_, err = windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		f.bury()
		return nil, err
	}
	var notAssigned error
	err = cmd.Process.WithHandle(func(handle uintptr) {
		notAssigned = windows.AssignProcessToJobObject(job, windows.Handle(handle))
	})
	if err = errors.Join(err, notAssigned); err != nil {
		f.bury()
		return nil, errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	return f, nil
}

// A family is a rank's job object.
type family struct {
	// bury kills what is left after the rank itself has ended.
	bury   func()
	leader *exec.Cmd
}

// signal can only kill. The console has given Ctrl-C to the ranks already.
func (f *family) signal(sig os.Signal) {
	if sig != os.Interrupt {
		_ = f.leader.Process.Kill() // it may have ended by now
	}
}

func (*family) resume() {}

// readAtOnce is never needed, since a pipe has no deadline here.
func readAtOnce(*os.File, []byte) int { return 0 }

// WatchLifeline has nothing to watch, since the job object ends a rank along with its supervisor.
func WatchLifeline(string) (stop func()) { return func() {} }
