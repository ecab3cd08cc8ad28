package nccl

import (
	"errors"

	"github.com/lockstep-go/lockstep/internal/cuda"
)

const (
	slotBytes = 4 << 20
	// slots lets one step be copied in, and one out, while NCCL works on a third.
	slots = 3
)

// staging is what carries host buffers to and from NCCL. It is made on first use and never grows,
// since freeing device memory waits for every kernel on the GPU.
type staging struct {
	up, down *cuda.Stream
	pinned   []byte
	device   uintptr
	slots    []slot
	events   []*cuda.Event
}

// A slot is device memory for one step, and as much pinned memory for the buffers that are not pinned themselves.
type slot struct {
	device                       uintptr
	pinned                       []byte
	loaded, communicated, stored *cuda.Event
}

func (s *staging) prepare(device *cuda.Device, slotBytes int, highPriority bool) (err error) {
	if s.up, err = device.NewStream(highPriority); err != nil {
		return err
	}
	if s.down, err = device.NewStream(highPriority); err != nil {
		return err
	}
	if s.pinned, err = device.AllocPinned(slots * slotBytes); err != nil {
		return err
	}
	if s.device, err = device.Alloc(slots * slotBytes); err != nil {
		return err
	}
	for i := range slots {
		next := slot{device: s.device + uintptr(i*slotBytes), pinned: s.pinned[i*slotBytes:][:slotBytes]}
		for _, event := range []**cuda.Event{&next.loaded, &next.communicated, &next.stored} {
			if *event, err = device.NewEvent(); err != nil {
				return err
			}
			s.events = append(s.events, *event)
		}
		s.slots = append(s.slots, next)
	}
	return nil
}

func (s *staging) release(device *cuda.Device) (err error) {
	for _, stream := range []*cuda.Stream{s.up, s.down} {
		if stream != nil {
			err = errors.Join(err, stream.Close())
		}
	}
	for _, event := range s.events {
		err = errors.Join(err, event.Close())
	}
	if s.device != 0 {
		err = errors.Join(err, device.Free(s.device))
	}
	if s.pinned != nil {
		err = errors.Join(err, device.FreePinned(s.pinned))
	}
	return err
}

// pipeline runs the steps, each one stage behind the next.
func (c *communicator) pipeline(steps []step) error {
	if len(steps) > 0 && c.staging.slots == nil {
		if err := c.staging.prepare(c.device, c.slotBytes, c.highPriority); err != nil {
			return err
		}
	}
	stages := [slots]func(*step, *slot) error{c.load, c.store, c.finish}
	for tick := range len(steps) + slots - 1 {
		for lag, stage := range stages {
			if i := tick - lag; i >= 0 && i < len(steps) {
				if err := stage(&steps[i], &c.staging.slots[i%slots]); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// load queues a step's copies to the GPU, and NCCL's work behind them.
func (c *communicator) load(s *step, at *slot) error {
	up := c.staging.up
	for _, p := range s.loads {
		err := c.touchBuffers(func() error {
			dst := at.device + uintptr(p.offset)
			switch {
			case p.host == nil:
				return up.Copy(dst, p.device, p.size)
			case c.device.IsPinned(p.host):
				return up.Upload(dst, p.host)
			}
			copy(at.pinned[p.offset:], p.host)
			return up.Upload(dst, at.pinned[p.offset:][:p.size])
		})
		if err != nil {
			return err
		}
	}
	if err := up.Record(at.loaded); err != nil {
		return err
	}
	if err := c.kernels.After(at.loaded); err != nil {
		return err
	}
	s.moveTo(at.device)
	if err := c.launch(s.pieces); err != nil {
		return err
	}
	return c.kernels.Record(at.communicated)
}

// store queues the copies back once the host has seen NCCL succeed. Queued any sooner, they would bring the
// rubbish of an aborted kernel to the caller's memory, at a time of NCCL's choosing.
func (c *communicator) store(s *step, at *slot) error {
	if err := c.poll("communicating", at.communicated.Done); err != nil {
		return err
	}
	down := c.staging.down
	for _, p := range s.stores {
		err := c.touchBuffers(func() error {
			src := at.device + uintptr(p.offset)
			switch {
			case p.host == nil:
				return down.Copy(p.device, src, p.size)
			case c.device.IsPinned(p.host):
				return down.Download(p.host, src)
			}
			return down.Download(at.pinned[p.offset:][:p.size], src)
		})
		if err != nil {
			return err
		}
	}
	return down.Record(at.stored)
}

// finish waits for the copies back, and frees the slot.
func (c *communicator) finish(s *step, at *slot) error {
	if err := c.poll("communicating", at.stored.Done); err != nil {
		return err
	}
	return c.touchBuffers(func() error {
		for _, p := range s.stores {
			if p.host != nil && !c.device.IsPinned(p.host) {
				copy(p.host, at.pinned[p.offset:])
			}
		}
		return nil
	})
}
