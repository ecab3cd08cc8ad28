package nccl

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/lockstep-go/lockstep/internal/cuda"
	"github.com/lockstep-go/lockstep/internal/dl"
)

type api struct {
	GetVersion     func(version *int32) result                                                   `c:"ncclGetVersion"`
	GetErrorString func(code result) string                                                      `c:"ncclGetErrorString"`
	GetLastError   func(comm uintptr) string                                                     `c:"ncclGetLastError"`
	GetUniqueID    func(id *uniqueID) result                                                     `c:"ncclGetUniqueId"`
	CommInitRank   func(comm *uintptr, size int32, id uniqueID, rank int32, c *config) result    `c:"ncclCommInitRankConfig"`
	CommSplit      func(comm uintptr, color, key int32, child *uintptr, c *config) result        `c:"ncclCommSplit"`
	CommAsyncError func(comm uintptr, state *result) result                                      `c:"ncclCommGetAsyncError"`
	CommFinalize   func(comm uintptr) result                                                     `c:"ncclCommFinalize"`
	CommDestroy    func(comm uintptr) result                                                     `c:"ncclCommDestroy"`
	CommAbort      func(comm uintptr) result                                                     `c:"ncclCommAbort"`
	GroupStart     func() result                                                                 `c:"ncclGroupStart"`
	GroupEnd       func() result                                                                 `c:"ncclGroupEnd"`
	PreMulSum      func(op *redOp, scalar *uint64, t dataType, where int32, comm uintptr) result `c:"ncclRedOpCreatePreMulSum"`
	RedOpDestroy   func(op redOp, comm uintptr) result                                           `c:"ncclRedOpDestroy"`

	Broadcast     func(in, out, count uintptr, t dataType, root int32, comm, stream uintptr) result           `c:"ncclBroadcast"`
	AllReduce     func(in, out, count uintptr, t dataType, op redOp, comm, stream uintptr) result             `c:"ncclAllReduce"`
	Reduce        func(in, out, count uintptr, t dataType, op redOp, root int32, comm, stream uintptr) result `c:"ncclReduce"`
	AllGather     func(in, out, count uintptr, t dataType, comm, stream uintptr) result                       `c:"ncclAllGather"`
	ReduceScatter func(in, out, count uintptr, t dataType, op redOp, comm, stream uintptr) result             `c:"ncclReduceScatter"`
	Send          func(in, count uintptr, t dataType, peer int32, comm, stream uintptr) result                `c:"ncclSend"`
	Recv          func(out, count uintptr, t dataType, peer int32, comm, stream uintptr) result               `c:"ncclRecv"`

	MemAlloc         func(address *uintptr, size uintptr) result               `c:"ncclMemAlloc" optional:"2.19"`
	MemFree          func(address uintptr) result                              `c:"ncclMemFree" optional:"2.19"`
	CommRegister     func(comm, address, size uintptr, handle *uintptr) result `c:"ncclCommRegister" optional:"2.19"`
	CommDeregister   func(comm, handle uintptr) result                         `c:"ncclCommDeregister" optional:"2.19"`
	GroupSimulateEnd func(info *simInfo) result                                `c:"ncclGroupSimulateEnd" optional:"2.22"`
}

type (
	result   int32
	dataType int32
	redOp    int32
	// uniqueID is passed by value, so it must be a struct.
	uniqueID struct{ Bytes [128]byte }
)

const (
	success     result = 0
	remoteError result = 6
	inProgress  result = 7
)

const (
	typeInt8 dataType = iota
	typeUint8
	typeInt32
	typeUint32
	typeInt64
	typeUint64
	typeFloat16
	typeFloat32
	typeFloat64
	typeBFloat16
)

const (
	opSum redOp = iota
	opProduct
	opMax
	opMin
	opAvg
)

const (
	scalarOnHost = 1
	noColor      = -1
	unset        = math.MinInt32
	configMagic  = 0xcafebeef
	simInfoMagic = 0x74685283
)

// config is ncclConfig_t as of 2.27. Older libraries read the part that they know, and newer ones fill in the rest.
type config struct {
	size                                            uintptr
	magic                                           uint32
	version                                         version
	blocking, cgaClusterSize, minCTAs, maxCTAs      int32
	netName                                         *byte
	splitShare, trafficClass                        int32
	commName                                        *byte
	collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs int32
}

type simInfo struct {
	size          uintptr
	magic         uint32
	version       version
	estimatedTime float32 // in microseconds
}

func newSimInfo() *simInfo {
	return &simInfo{size: unsafe.Sizeof(simInfo{}), magic: simInfoMagic, version: version2(22), estimatedTime: -1}
}

// version is NCCL's code for a release.
type version int32

const oldestMinor = 18 // the first with ncclCommSplit

func version2(minor version) version { return 20000 + minor*100 }

func (v version) String() string {
	if v < 10000 { // as releases up to 2.8 counted
		return fmt.Sprintf("%d.%d.%d", v/1000, v/100%10, v%100)
	}
	return fmt.Sprintf("%d.%d.%d", v/10000, v/100%100, v%100)
}

type library struct {
	api
	name    string
	version version
}

func load(path string) (*library, error) {
	var lib *library
	_, err := dl.Open(dl.Search{
		What: "NCCL", Path: path, Env: "LOCKSTEP_NCCL_LIBRARY", Names: []string{"libnccl.so.2"},
		Check: func(found *dl.Library) error {
			lib = &library{name: found.Name()}
			// An old library lacks symbols too, but its age is the better message.
			missing := cuda.Bind(found, &lib.api)
			if lib.GetVersion != nil && lib.GetVersion((*int32)(&lib.version)) == success && lib.version < version2(oldestMinor) {
				return fmt.Errorf("version %v is older than 2.%d", lib.version, oldestMinor)
			}
			return missing
		},
	})
	if err != nil {
		return nil, err
	}
	return lib, nil
}

// A libraryError is a call that NCCL failed.
type libraryError struct {
	code result
	text string
}

func (e *libraryError) Error() string { return e.text }

// check accepts work in progress too: the caller then polls the communicator.
func (l *library) check(doing string, code result) error {
	if code == success || code == inProgress {
		return nil
	}
	text := fmt.Sprintf("%s: NCCL error %d, %s", doing, code, l.GetErrorString(code))
	if warning := l.GetLastError(0); warning != "" {
		text += fmt.Sprintf("; its last warning was %q", warning)
	}
	return &libraryError{code: code, text: text}
}
