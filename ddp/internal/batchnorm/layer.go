// Package batchnorm manages the running statistics of gorgonia's BatchNorm, and computes it over all ranks.
package batchnorm

import (
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// A Layer is one BatchNorm op. The running statistics stay in the op, where the user finds them.
type Layer struct {
	Mean, Variance *tensor.Dense

	training          *bool
	momentum, epsilon float64

	// The synchronised statistics of the pass in progress.
	count        float64
	mean, invStd []float64
	message      []float64
}

// NewLayer takes over op, and keeps any statistics that it has.
func NewLayer(op *G.BatchNormOp) *Layer {
	mean, variance := op.Stats()
	l := &Layer{Mean: mean.(*tensor.Dense), Variance: variance.(*tensor.Dense), training: inspect.BatchNormTraining(op)}
	l.momentum, l.epsilon = inspect.BatchNormSettings(op)
	channels := l.Mean.Size()
	l.mean, l.invStd, l.message = make([]float64, channels), make([]float64, channels), make([]float64, 1+2*channels)
	// A new op's variance is 0 until a machine is made for it.
	if inspect.AllZero(l.Mean.Raw) && inspect.AllZero(l.Variance.Raw) {
		for c := range channels {
			blend(l.Variance, c, 1, 1)
		}
	}
	return l
}

// SetTraining switches the op's mode and, unlike the op's own method, keeps its statistics.
func (l *Layer) SetTraining(training bool) { *l.training = training }

// combine turns every rank's count, means and sums of squared deviations into those of the
// whole batch. Merging deviations, not raw squares, stays accurate when a mean dwarfs the spread.
func (l *Layer) combine(all []float64) {
	channels, stride := len(l.mean), len(l.message)
	l.count = 0
	for at := 0; at < len(all); at += stride {
		l.count += all[at]
	}
	for c := range channels {
		var mean, squares float64
		for at := 0; at < len(all); at += stride {
			mean += all[at] * all[at+1+c]
		}
		mean /= max(l.count, 1)
		for at := 0; at < len(all); at += stride {
			offset := all[at+1+c] - mean
			squares += all[at+1+channels+c] + all[at]*offset*offset
		}
		l.mean[c], l.invStd[c] = mean, 1/math.Sqrt(squares/max(l.count, 1)+l.epsilon)
		if l.count > 1 { // one value says nothing about a variance
			blend(l.Mean, c, mean, l.momentum)
			blend(l.Variance, c, squares/(l.count-1), l.momentum)
		}
	}
}

// blend moves element c of t towards x by the given share.
func blend(t *tensor.Dense, c int, x, share float64) {
	if t.Dtype() == tensor.Float32 {
		t.SetF32(c, float32(share*x+(1-share)*float64(t.GetF32(c))))
	} else {
		t.SetF64(c, share*x+(1-share)*t.GetF64(c))
	}
}
