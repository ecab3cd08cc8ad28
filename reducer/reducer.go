package reducer

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"sync/atomic"

	"github.com/lockstep-go/lockstep/bucket"
	"github.com/lockstep-go/lockstep/internal/hookstate"
	"github.com/lockstep-go/lockstep/internal/ranks"
	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
)

// A Reducer is one rank's gradients for one model. Several can share a group, if all ranks use them in the same order.
// Its methods are for one goroutine at a time, except RequestStop and Pass.Ready.
type Reducer struct {
	group  *pg.Group
	config Config
	params []bucket.Param
	name   string // tells this model's collectives from another's
	layout *layout
	hook   hookstate.Store

	tally  tally
	usage  usage
	guard  guard
	stop   atomic.Bool
	active *Pass
	err    error // why it takes no more calls

	// All ranks keep these alike, joined ones too.
	steps      int // that synchronised
	hookSteps  int // the same without the skipped ones, and carried over by a checkpoint
	lastActive int // the highest rank in the latest pass

	stepped bool // apart from the other ranks, since the weights were last averaged
}

// New returns a reducer for params, which are float32 or float64, with all gradients zero. All ranks call it, and it
// fails on all if they differ. The result must be closed. New leaves the weights alone: the caller makes them equal.
func New(ctx context.Context, g *pg.Group, params []bucket.Param, c Config) (*Reducer, error) {
	if g == nil || ctx == nil {
		return nil, invalidf("the context or the group is nil")
	}
	r := &Reducer{group: g, params: uniquelyNamed(params), lastActive: g.Size() - 1}
	buckets, refusal := r.plan(c)
	if err := r.compare(ctx, buckets, refusal); err != nil {
		return nil, err
	}
	number, err := g.Store().Add(ctx, fmt.Sprint("reducers/", g.Rank()), 1)
	if err != nil {
		err = fmt.Errorf("reducer: numbering the model: %w", err)
		g.Abort(err)
		return nil, err
	}
	r.name = fmt.Sprint("model ", number)
	r.usage.byRank = make([]bool, len(params))
	if r.layout, err = r.newLayout(ctx, buckets); err != nil {
		return nil, err
	}
	r.recordConstruction(buckets)
	return r, nil
}

// uniquelyNamed copies params, changing the names that hook state and errors could not go by.
func uniquelyNamed(params []bucket.Param) []bucket.Param {
	params = slices.Clone(params)
	taken := map[string]bool{"": true}
	for i := range params {
		p := &params[i]
		for taken[p.Name] {
			p.Name += fmt.Sprint("#", i)
		}
		taken[p.Name], p.Shape = true, slices.Clone(p.Shape)
	}
	return params
}

// plan checks what this rank can by itself, and assigns the first buckets.
func (r *Reducer) plan(c Config) (_ [][]int, err error) {
	if r.config, err = c.withDefaults(r.group); err != nil {
		return nil, err
	}
	for _, p := range r.params {
		if p.DType != pg.Float32 && p.DType != pg.Float64 {
			return nil, invalidf("parameter %q is %v, but only float32 and float64 can be trained", p.Name, p.DType)
		}
	}
	order := c.Order
	if order == nil {
		order = make([]int, len(r.params))
		for i := range order {
			order[i] = len(order) - 1 - i
		}
	}
	return r.assign(order)
}

func (r *Reducer) assign(order []int) ([][]int, error) {
	return bucket.AssignInOrder(r.params, order, r.config.FirstBucketBytes, r.config.BucketBytes)
}

// compare fails on all ranks if any refused its arguments or was given others.
func (r *Reducer) compare(ctx context.Context, buckets [][]int, refusal error) error {
	topics := []struct{ name, text string }{
		{"parameters (shapes, types or sparseness)", r.describeParams()},
		{fmt.Sprintf("settings (rank %d has %s)", r.group.Rank(), r.config.agreed()), r.config.agreed()},
		{"orders of the gradients", fmt.Sprint(buckets)},
	}
	own := make([]uint64, len(topics)) // zeros stand for a refusal
	for i, topic := range topics {
		if hash := fnv.New64a(); refusal == nil {
			hash.Write([]byte(topic.text))
			own[i] = hash.Sum64()
		}
	}
	turn := r.group.Reserve("new reducer")
	defer turn.Release()
	all, err := gather(ctx, turn.Group(), own)
	if refusal != nil || err != nil {
		return errors.Join(refusal, err)
	}
	everyone := ranks.All(r.group.Size())
	if refused := where(everyone, func(rank int) bool { return all[rank][0] == 0 }); len(refused) > 0 {
		return errorf(pg.ErrMismatch, "the parameters or settings were refused on %s", ranks.Name(refused))
	}
	for i, topic := range topics {
		if odd, usual := dissenters(everyone, func(rank int) uint64 { return all[rank][i] }); len(odd) > 0 {
			return errorf(pg.ErrMismatch, "rank %d and %s have different %s", usual, ranks.Name(odd), topic.name)
		}
	}
	return nil
}

func (r *Reducer) describeParams() string {
	var text []byte
	for _, p := range r.params {
		text = fmt.Appendln(text, p.DType, p.Shape, p.Sparse)
	}
	return string(text)
}

func (r *Reducer) recordConstruction(buckets [][]int) {
	c := &r.config
	params := make([]logger.Param, len(r.params))
	for i, p := range r.params {
		params[i] = logger.Param{Name: p.Name, DType: p.DType, Bytes: int64(r.Grad(i).Size())}
	}
	c.Recorder.Construct(logger.Layout{
		Params: params, Buckets: buckets, BucketBytes: c.BucketBytes, FirstBucketBytes: c.FirstBucketBytes,
		Hook: c.Hook.String(), FindUnused: c.FindUnused, StaticGraph: c.StaticUse,
	})
}

// Grad returns the gradient of parameter i, or the zero Buffer if there is none. It is the caller's, except from
// Pass.Ready until Pass.Finish returns. It is valid until Close, or until a result says Rebuilt.
func (r *Reducer) Grad(i int) pg.Buffer {
	if i < 0 || i >= len(r.params) {
		return pg.Buffer{}
	}
	return r.layout.storage.Views[i]
}

// RequestStop makes Result.Stop true on all ranks, from the next step that this rank begins or serves in Join.
// It is local, and may be called from any goroutine.
func (r *Reducer) RequestStop() { r.stop.Store(true) }

// Close abandons an unfinished pass and frees the gradients. It is local, and does nothing a second time.
func (r *Reducer) Close() error {
	if r.active != nil {
		r.active.Abandon(errors.New("the reducer was closed during a pass"))
	}
	r.err = invalidf("the reducer is closed")
	return errors.Join(r.layout.storage.Free(), r.hook.Free())
}

// idle returns nil if the reducer can take a call that communicates.
func (r *Reducer) idle(ctx context.Context) error {
	switch {
	case r.err != nil:
		return r.err
	case ctx == nil:
		return invalidf("the context is nil")
	case r.active != nil:
		return invalidf("the last pass has not been finished")
	}
	return nil
}

func (r *Reducer) reserve(what string) *pg.Turn { return r.group.Reserve(r.name + " " + what) }

// A verdict is an error that all ranks reach at the same point. It leaves the group intact: aborting it could
// reach a slower rank before the verdict does, which would then report less.
type verdict struct{ error }

func (v verdict) Unwrap() error { return v.error }

// alert tells the other ranks of an error that they may not know, and would otherwise wait on.
func (r *Reducer) alert(err error) {
	if _, common := errors.AsType[verdict](err); !common {
		r.group.Abort(err)
	}
}

// fail ends the reducer's use, unless err is nil or uneven inputs, and returns err.
func (r *Reducer) fail(err error) error {
	if err == nil {
		return nil
	}
	r.alert(err)
	if !errors.Is(err, ErrUneven) {
		r.err = err
	}
	r.config.Recorder.Fail(err)
	return err
}
