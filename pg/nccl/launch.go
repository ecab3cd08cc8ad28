package nccl

import (
	"cmp"

	"github.com/lockstep-go/lockstep/internal/cuda"
	"github.com/lockstep-go/lockstep/pg"
)

// collectives runs the operations of one call, which all ranks have arrived at.
func (c *communicator) collectives(ops []pg.Op, agreed terms) error {
	var tasks []task
	for i, op := range ops {
		if a, native := arithmeticOf(op); native && (!agreed.staged || !inexactOnGPU(op)) {
			tasks = append(tasks, newTask(op, a, c.rank, c.size))
		} else if err := c.reduceOnHost(op, agreed.factors[i]); err != nil {
			return err
		}
	}
	return c.perform(agreed.staged, tasks...)
}

// perform returns when the tasks are done. Unless they are staged, they are all in device memory.
func (c *communicator) perform(staged bool, tasks ...task) error {
	if _, err := c.stream(); err != nil {
		return err
	}
	if staged {
		return c.pipeline(c.plan(tasks))
	}
	if err := c.launch(tasks); err != nil {
		return err
	}
	return c.poll("communicating", c.kernels.Done)
}

// stream returns the stream for NCCL's kernels, which is made on first use.
func (c *communicator) stream() (_ *cuda.Stream, err error) {
	if c.kernels == nil {
		c.kernels, err = c.device.NewStream(c.highPriority)
	}
	return c.kernels, err
}

// launch puts tasks in device memory on the stream as one group, which NCCL fuses.
func (c *communicator) launch(tasks []task) error {
	const doing = "launching a group of calls"
	if err := c.lib.check(doing, c.lib.GroupStart()); err != nil {
		return err
	}
	var err error
	for i := 0; i < len(tasks) && err == nil; i++ {
		err = c.enqueue(c.handle, c.kernels.Handle, &tasks[i])
	}
	// The group ends whatever happened in it, or it would swallow this thread's later calls.
	if err = cmp.Or(err, c.lib.check(doing, c.lib.GroupEnd())); err != nil {
		return err
	}
	return c.settle(doing)
}

func (c *communicator) enqueue(comm, stream uintptr, t *task) (err error) {
	if t.size == 0 {
		return nil
	}
	if t.kind == exchange {
		return c.enqueueExchange(comm, stream, t)
	}
	op := t.op
	if t.factor != nil {
		const doing = "making a pre-multiplied sum"
		if err := c.lib.check(doing, c.lib.PreMulSum(&op, t.factor, t.element, scalarOnHost, comm)); err != nil {
			return err
		}
		defer func() { err = cmp.Or(err, c.lib.check(doing, c.lib.RedOpDestroy(op, comm))) }()
	}
	in, out, count, root := t.ins[0].device, t.outs[0].device, uintptr(t.size/t.width), int32(t.root)
	var code result
	switch t.kind {
	case pg.KindBroadcast:
		code = c.lib.Broadcast(in, out, count, t.element, root, comm, stream)
	case pg.KindAllReduce:
		code = c.lib.AllReduce(in, out, count, t.element, op, comm, stream)
	case pg.KindReduce:
		code = c.lib.Reduce(in, out, count, t.element, op, root, comm, stream)
	case pg.KindAllGather:
		code = c.lib.AllGather(in, out, count, t.element, comm, stream)
	default:
		code = c.lib.ReduceScatter(in, out, count, t.element, op, comm, stream)
	}
	return c.lib.check(t.kind.String(), code)
}

func (c *communicator) enqueueExchange(comm, stream uintptr, t *task) error {
	for peer, in := range t.ins {
		out := t.outs[peer]
		if peer == c.rank && in.device == out.device {
			continue // in place
		}
		if in.size > 0 {
			if err := c.lib.check("send", c.lib.Send(in.device, uintptr(in.size), typeUint8, int32(peer), comm, stream)); err != nil {
				return err
			}
		}
		if out.size > 0 {
			if err := c.lib.check("receive", c.lib.Recv(out.device, uintptr(out.size), typeUint8, int32(peer), comm, stream)); err != nil {
				return err
			}
		}
	}
	return nil
}
