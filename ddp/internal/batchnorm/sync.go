package batchnorm

import (
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// Ranks is the communication that synchronised statistics need.
type Ranks interface {
	// Gather returns every rank's values, in rank order. The result is valid until the next call.
	Gather(values []float64) ([]float64, error)
	// Sum replaces values by their sum over the ranks.
	Sum(values []float64) error
}

// A Batch describes this rank's share of a pass.
type Batch struct {
	// Rows is how many leading rows are real; the rest is padding. Negative means all.
	Rows int
	// Weight is proportional to the factor by which this rank's gradients will be scaled.
	// A rank of weight 0 takes no part in the statistics.
	Weight float64
}

// A layout is a tensor seen as rows × channels × width, of which the first realRows count.
type layout struct{ rows, realRows, channels, width int }

func (b Batch) layout(shape tensor.Shape) (layout, error) {
	at := layout{rows: shape[0], realRows: b.Rows, channels: shape[1], width: shape[2:].TotalSize()}
	switch {
	case b.Rows > at.rows:
		return at, fmt.Errorf("the batch is said to have %d rows, but this BatchNorm's input has %d", b.Rows, at.rows)
	case b.Weight == 0:
		at.realRows = 0
	case b.Rows < 0:
		at.realRows = at.rows
	}
	return at, nil
}

// plane returns the elements of one row and channel.
func plane[T inspect.Float](data []byte, at layout, row, channel int) []T {
	return inspect.As[T](data)[(row*at.channels+channel)*at.width:][:at.width]
}

// Forward normalises x by the statistics of all ranks' batches, and updates the running ones.
func (l *Layer) Forward(ranks Ranks, batch Batch, x G.Value) (G.Value, error) {
	in, at, err := l.operand(batch, x)
	if err != nil {
		return nil, err
	}
	out := tensor.New(tensor.Of(x.Dtype()), tensor.WithShape(x.Shape()...))
	if x.Dtype() == tensor.Float32 {
		return out, forward[float32](l, ranks, out.Raw, in, at)
	}
	return out, forward[float64](l, ranks, out.Raw, in, at)
}

// Backward returns the gradient with respect to x, given dy, that of Forward's result.
//
// The loss is the weighted sum of the ranks' losses, and each of them depends on x through
// the statistics. So the ranks' sums enter by weight, and are divided by our own, which the
// reduction of the parameters' gradients will apply again.
func (l *Layer) Backward(ranks Ranks, batch Batch, x, dy G.Value) (G.Value, error) {
	in, at, err := l.operand(batch, x)
	if err != nil {
		return nil, err
	}
	grad, _, err := l.operand(batch, dy)
	if err != nil {
		return nil, err
	}
	out := tensor.New(tensor.Of(x.Dtype()), tensor.WithShape(x.Shape()...))
	if x.Dtype() == tensor.Float32 {
		return out, backward[float32](l, ranks, batch.Weight, out.Raw, in, grad, at)
	}
	return out, backward[float64](l, ranks, batch.Weight, out.Raw, in, grad, at)
}

// MirrorForward stands in for Forward on a rank that has no batch.
func (l *Layer) MirrorForward(ranks Ranks) error {
	clear(l.message)
	return l.share(ranks)
}

// MirrorBackward stands in for Backward on a rank that has no batch.
func (l *Layer) MirrorBackward(ranks Ranks) error {
	clear(l.message)
	return ranks.Sum(l.message[1:])
}

func (l *Layer) operand(batch Batch, v G.Value) ([]byte, layout, error) {
	data, ok := inspect.Packed(v)
	if shape := v.Shape(); !ok || v.Dtype() != l.Mean.Dtype() || len(shape) < 2 || shape[1] != len(l.mean) {
		return nil, layout{}, fmt.Errorf("a BatchNorm of %d %v channels got a %v value of shape %v",
			len(l.mean), l.Mean.Dtype(), v.Dtype(), shape)
	}
	at, err := batch.layout(v.Shape())
	return data, at, err
}

func (l *Layer) share(ranks Ranks) error {
	all, err := ranks.Gather(l.message)
	if err == nil {
		l.combine(all)
	}
	return err
}

// measure writes the count, each channel's mean, and each channel's sum of squared deviations.
func measure[T inspect.Float](message []float64, in []byte, at layout) {
	count := float64(at.realRows * at.width)
	message[0] = count
	for c := range at.channels {
		var mean, squares float64
		for row := range at.realRows {
			for _, x := range plane[T](in, at, row, c) {
				mean += float64(x)
			}
		}
		mean /= max(count, 1)
		for row := range at.realRows {
			for _, x := range plane[T](in, at, row, c) {
				squares += (float64(x) - mean) * (float64(x) - mean)
			}
		}
		message[1+c], message[1+at.channels+c] = mean, squares
	}
}

func forward[T inspect.Float](l *Layer, ranks Ranks, out, in []byte, at layout) error {
	measure[T](l.message, in, at)
	if err := l.share(ranks); err != nil {
		return err
	}
	for row := range at.rows {
		for c := range at.channels {
			y, mean, invStd := plane[T](out, at, row, c), l.mean[c], l.invStd[c]
			for i, x := range plane[T](in, at, row, c) {
				y[i] = T((float64(x) - mean) * invStd)
			}
		}
	}
	return nil
}

func backward[T inspect.Float](l *Layer, ranks Ranks, weight float64, out, in, grad []byte, at layout) error {
	sums, dots := l.message[1:1+at.channels], l.message[1+at.channels:]
	for c := range at.channels {
		var sum, dot float64
		for row := range at.realRows {
			x := plane[T](in, at, row, c)
			for i, dy := range plane[T](grad, at, row, c) {
				sum += float64(dy)
				dot += float64(dy) * (float64(x[i]) - l.mean[c])
			}
		}
		sums[c], dots[c] = weight*sum, weight*dot
	}
	if err := ranks.Sum(l.message[1:]); err != nil {
		return err
	}
	for row := range at.realRows {
		for c := range at.channels {
			mean, invStd := l.mean[c], l.invStd[c]
			shift, slope := sums[c]/(weight*l.count), dots[c]*invStd*invStd/(weight*l.count)
			x, dx := plane[T](in, at, row, c), plane[T](out, at, row, c)
			for i, dy := range plane[T](grad, at, row, c) {
				dx[i] = T((float64(dy) - shift - (float64(x[i])-mean)*slope) * invStd)
			}
		}
	}
	return nil
}
