package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lockstep-go/lockstep/internal/cuda"
	"github.com/lockstep-go/lockstep/pg"
)

// A GPU is the device that one rank of a group uses. It is safe for concurrent use.
// For device memory of your own, see [pg.DeviceBuffer].
type GPU struct {
	group   *pg.Group
	backend *backend
}

// GPUOf returns this rank's GPU in a group whose Backend or DeviceBackend is NCCL.
func GPUOf(g *pg.Group) (*GPU, error) {
	if g == nil {
		return nil, invalidf("the group is nil")
	}
	var gpu *GPU
	for _, candidate := range g.Backends() { // the last is the one that gets device buffers
		if b, ok := candidate.(*backend); ok {
			gpu = &GPU{group: g, backend: b}
		}
	}
	if gpu == nil {
		return nil, unsupportedf("the group's backend is %s, not nccl", g.BackendName())
	}
	return gpu, nil
}

// Ordinal returns the GPU's number among those that the process sees. Its context is the primary one.
func (g *GPU) Ordinal() int { return g.backend.device.Ordinal }

// Alloc returns n zeroed elements of device memory. It is local. The memory is the caller's until [pg.Buffer.Free],
// even after the group is closed.
func (g *GPU) Alloc(t pg.DType, n int) (pg.Buffer, error) {
	return g.allocate(t, n, func(size int) (uintptr, func() error, error) {
		address, err := g.backend.device.Alloc(size)
		return address, func() error { return g.backend.device.Free(address) }, err
	})
}

// AllocRegistered is Alloc for a large, long-lived buffer that NCCL is to use without copies of its own.
// It needs NCCL 2.19. If one rank passes registered memory to a call, all must, at the same offset.
// A failure to register, or the end of ctx, aborts the group.
func (g *GPU) AllocRegistered(ctx context.Context, t pg.DType, n int) (pg.Buffer, error) {
	b, lib := g.backend, g.backend.lib
	if ctx == nil {
		return pg.Buffer{}, invalidf("the context is nil")
	}
	if lib.MemAlloc == nil || lib.CommRegister == nil {
		return pg.Buffer{}, unsupportedf("registering memory needs NCCL 2.19, not %v", lib.version)
	}
	return g.allocate(t, n, func(size int) (uintptr, func() error, error) {
		var address, handle uintptr
		err := b.device.Run(func() error {
			return lib.check(fmt.Sprintf("allocating %d bytes", size), lib.MemAlloc(&address, uintptr(size)))
		})
		if err != nil {
			return 0, nil, err
		}
		free := func() error {
			return b.device.Run(func() error { return lib.check("freeing device memory", lib.MemFree(address)) })
		}
		err = b.run(ctx, b.main, func() error {
			return lib.check("registering memory", lib.CommRegister(b.main.handle, address, uintptr(size), &handle))
		})
		if err != nil {
			return 0, nil, errors.Join(err, free())
		}
		return address, func() error {
			// If this fails the communicator is gone, and its registrations with it.
			_ = b.run(context.Background(), b.main, func() error {
				return lib.check("deregistering memory", lib.CommDeregister(b.main.handle, handle))
			})
			return free()
		}, nil
	})
}

func (g *GPU) allocate(t pg.DType, n int, from func(size int) (address uintptr, free func() error, err error)) (pg.Buffer, error) {
	const anywhere = 1
	if _, err := pg.DeviceBuffer(t, anywhere, n, nil); err != nil {
		return pg.Buffer{}, err
	}
	if n == 0 {
		return pg.DeviceBuffer(t, 0, 0, nil)
	}
	address, free, err := from(n * t.Size())
	if err != nil {
		return pg.Buffer{}, err
	}
	if err := g.backend.device.Once(func(s *cuda.Stream) error { return s.Zero(address, n*t.Size()) }); err != nil {
		return pg.Buffer{}, errors.Join(err, free())
	}
	return pg.DeviceBuffer(t, address, n, free)
}

// Copy fills dst from src, which has the same type and length. Each may be host memory or this GPU's.
// It is local, works after the group is closed, and has finished with both when it returns.
func (g *GPU) Copy(dst, src pg.Buffer) error {
	if dst.DType() != src.DType() || dst.Len() != src.Len() {
		return invalidf("%v cannot be copied into %v", src, dst)
	}
	for _, b := range []pg.Buffer{dst, src} {
		if spanOf(b).size != b.Size() {
			return invalidf("%v has been freed", b)
		}
		if err := checkDevice(g.backend.device, b); err != nil {
			return err
		}
	}
	return copySpan(g.backend.device, spanOf(dst), spanOf(src))
}

func copySpan(device *cuda.Device, dst, src span) error {
	switch size := uintptr(src.size); {
	case size == 0:
		return nil
	case dst.host != nil && src.host != nil:
		copy(dst.host, src.host)
		return nil
	case dst.host != nil:
		return device.Once(func(s *cuda.Stream) error { return s.Download(dst.host, src.device) })
	case src.host != nil:
		return device.Once(func(s *cuda.Stream) error { return s.Upload(dst.device, src.host) })
	case dst.device < src.device+size && src.device < dst.device+size:
		return invalidf("the device buffers overlap")
	}
	return device.Once(func(s *cuda.Stream) error { return s.Copy(dst.device, src.device, src.size) })
}

// Estimate returns how long NCCL's model expects op to take, and leaves its buffers alone. It needs NCCL 2.22, and
// a broadcast, allreduce, reduce, allgather or reduce-scatter that NCCL does by itself, on device buffers.
// All ranks call it alike. It takes its turn like a collective, and the first call makes another communicator.
func (g *GPU) Estimate(ctx context.Context, op pg.Op) (time.Duration, error) {
	b := g.backend
	t, err := b.estimable(op)
	if err != nil {
		return 0, err
	}
	turn := g.group.Reserve("estimate " + op.String())
	defer turn.Release()
	// NCCL does a lone rank's collective at once, even in a simulation.
	if err := turn.Group().Barrier(ctx); err != nil || b.size == 1 || t.size == 0 {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, g.group.Timeout())
	defer cancel()
	info := newSimInfo()
	if err := b.run(ctx, b.main, func() error { return b.main.simulate(&t, info) }); err != nil {
		return 0, err
	}
	return time.Duration(float64(info.estimatedTime) * float64(time.Microsecond)), nil
}

func (b *backend) estimable(op pg.Op) (task, error) {
	if b.lib.GroupSimulateEnd == nil {
		return task{}, unsupportedf("estimates need NCCL 2.22, not %v", b.lib.version)
	}
	a, native := arithmeticOf(op)
	switch op.Kind {
	case pg.KindBroadcast, pg.KindAllReduce, pg.KindReduce, pg.KindAllGather, pg.KindReduceScatter:
	default:
		native = false
	}
	switch {
	case !native || !op.In.OnDevice() || !op.Out.OnDevice():
		return task{}, unsupportedf("NCCL estimates only its own collectives on device buffers, not this %v", op)
	case op.Peer < 0 || op.Peer >= b.size:
		return task{}, invalidf("there is no rank %d in a group of %d", op.Peer, b.size)
	case op.Kind == pg.KindAllGather && op.Out.Size() != b.size*op.In.Size(),
		op.Kind == pg.KindReduceScatter && op.In.Size() != b.size*op.Out.Size():
		return task{}, invalidf("%v and %v do not fit %d ranks", op.Out, op.In, b.size)
	}
	return newTask(op, a, b.rank, b.size), b.Supports(op)
}

// simulate uses a blocking communicator, because a non-blocking one ignores the request and launches the kernels.
func (c *communicator) simulate(t *task, info *simInfo) (err error) {
	const doing = "estimating"
	if c.estimator == 0 {
		settings := *c.config
		settings.blocking = 1
		if c.estimator, err = c.split(0, c.rank, &settings); err != nil {
			return err
		}
	}
	stream, err := c.stream()
	if err != nil {
		return err
	}
	if err := c.lib.check(doing, c.lib.GroupStart()); err != nil {
		return err
	}
	err = c.enqueue(c.estimator, stream.Handle, t)
	code := c.lib.GroupSimulateEnd(info)
	if code == inProgress {
		return errors.New("NCCL started the call that it was to estimate; unset NCCL_COMM_BLOCKING")
	}
	return cmp.Or(err, c.lib.check(doing, code))
}
