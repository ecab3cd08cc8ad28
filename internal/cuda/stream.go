package cuda

import (
	"errors"
	"runtime"
)

// A Stream runs work on the GPU in order, later. The memory that the work names must stay valid, and unchanged
// by the host, until it is done. Copies must not be empty.
type Stream struct {
	Handle uintptr
	device *Device
}

// NewStream returns a stream that waits for no other, not even the default one. Call it inside Run.
func (d *Device) NewStream(highPriority bool) (*Stream, error) {
	var priority int32
	if highPriority {
		if err := d.check("asking for the streams' priorities", d.api.CtxPriorityRange(new(int32), &priority)); err != nil {
			return nil, err
		}
	}
	s := &Stream{device: d}
	if err := d.check("creating a stream", d.api.StreamCreate(&s.Handle, streamNonBlocking, priority)); err != nil {
		return nil, err
	}
	return s, nil
}

// Once lets queue put work on a new stream, and returns when that is done. It needs no Run.
func (d *Device) Once(queue func(*Stream) error) error {
	return d.Run(func() error {
		s, err := d.NewStream(false)
		if err != nil {
			return err
		}
		defer runtime.KeepAlive(queue) // and with it any Go memory that the GPU is still copying
		return errors.Join(queue(s), s.Close())
	})
}

// Upload copies from the host. Unless src is pinned, the call may block.
func (s *Stream) Upload(dst uintptr, src []byte) error {
	return s.device.check("copying to the GPU", s.device.api.MemcpyHtoDAsync(dst, &src[0], uintptr(len(src)), s.Handle))
}

// Download copies to the host. Unless dst is pinned, the call may block.
func (s *Stream) Download(dst []byte, src uintptr) error {
	return s.device.check("copying from the GPU", s.device.api.MemcpyDtoHAsync(&dst[0], src, uintptr(len(dst)), s.Handle))
}

// Copy copies within the GPU, between ranges that do not overlap.
func (s *Stream) Copy(dst, src uintptr, size int) error {
	return s.device.check("copying on the GPU", s.device.api.MemcpyDtoDAsync(dst, src, uintptr(size), s.Handle))
}

// Zero clears device memory.
func (s *Stream) Zero(dst uintptr, size int) error {
	return s.device.check("clearing device memory", s.device.api.MemsetD8Async(dst, 0, uintptr(size), s.Handle))
}

// Record makes e stand for the work that is on the stream now.
func (s *Stream) Record(e *Event) error {
	return s.device.check("recording an event", s.device.api.EventRecord(e.handle, s.Handle))
}

// After holds the stream's further work until what e stands for now is done.
func (s *Stream) After(e *Event) error {
	return s.device.check("ordering two streams", s.device.api.StreamWaitEvent(s.Handle, e.handle, 0))
}

// Done reports whether the stream has finished all its work.
func (s *Stream) Done() (bool, error) { return s.device.finished(s.device.api.StreamQuery(s.Handle)) }

// Wait blocks until the stream has finished all its work.
func (s *Stream) Wait() error {
	return s.device.check("waiting for the GPU", s.device.api.StreamSynchronize(s.Handle))
}

// Close waits for the stream and releases it.
func (s *Stream) Close() error {
	return errors.Join(s.Wait(), s.device.check("destroying a stream", s.device.api.StreamDestroy(s.Handle)))
}

// An Event marks a point in a stream.
type Event struct {
	handle uintptr
	device *Device
}

// NewEvent returns an event. Call it inside Run.
func (d *Device) NewEvent() (*Event, error) {
	e := &Event{device: d}
	if err := d.check("creating an event", d.api.EventCreate(&e.handle, eventDisableTiming)); err != nil {
		return nil, err
	}
	return e, nil
}

// Done reports whether the work that e stands for has finished.
func (e *Event) Done() (bool, error) { return e.device.finished(e.device.api.EventQuery(e.handle)) }

// Close releases the event.
func (e *Event) Close() error {
	return e.device.check("destroying an event", e.device.api.EventDestroy(e.handle))
}

func (d *Device) finished(code result) (bool, error) {
	if code == notReady {
		return false, nil
	}
	return code == success, d.check("waiting for the GPU", code)
}
