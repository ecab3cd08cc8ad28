// Package solver provides SGD, Adam and AdamW as gorgonia solvers, with PyTorch's formulas and with state that can be
// saved. Each updates a parameter and zeroes its gradient in one vectorised pass, in float32 or float64, and gives the
// same bits on every machine.
//
// A parameter is known by the memory of its value, not by its position. So Step takes any subset of the parameters, in
// any order, and the nodes of a new graph over the same tensors. One that is left out gets no momentum, decay or step
// count. A node keeps its state when it is given another tensor of the same shape.
//
// Solvers never communicate, and are not safe for concurrent use. Their errors are [ErrNotFinite] or [pg.ErrInvalid].
package solver

import (
	"errors"
	"fmt"
	"math"

	_ "go4.org/unsafe/assume-no-moving-gc" // Users inherit a version under which gorgonia starts.
	"gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/pg"
)

// ErrNotFinite is wrapped by the error of a Step that must clip gradients whose norm is NaN or infinite. That Step
// zeroes the gradients and changes nothing else, so training can go on with the next batch.
var ErrNotFinite = errors.New("the gradient's norm is not finite")

const defaultLearnRate = 0.001

// core is what all the solvers have in common.
type core struct {
	learnRate   [1]float64 // an array, so that State can lend it
	maxGradNorm float64
	memory      memory
	made        bool // by a constructor; the zero value would train at a rate of 0
}

// rule is what sets one solver apart.
type rule interface {
	validate() error
	// averages names the arrays that the rule keeps for each parameter.
	averages() []string
	update(p *parameter, learnRate, gradScale float64)
}

func newCore(learnRate, maxGradNorm float64) core {
	if learnRate == 0 {
		learnRate = defaultLearnRate
	}
	return core{learnRate: [1]float64{learnRate}, maxGradNorm: maxGradNorm, made: true}
}

// step checks everything before it changes anything.
func (c *core) step(r rule, model []gorgonia.ValueGrad) error {
	if !c.made {
		return errors.New("a solver must come from NewSGD, NewAdam or NewAdamW")
	}
	err := errors.Join(nonNegative("LearnRate", c.learnRate[0]), r.validate())
	if !(c.maxGradNorm >= 0) {
		err = errors.Join(err, fmt.Errorf("MaxGradNorm is %v, but must be 0 or more", c.maxGradNorm))
	}
	if err != nil {
		return err
	}
	params, err := readParameters(model)
	if err != nil {
		return err
	}
	if err := readGradients(params); err != nil {
		return err
	}
	if err := c.memory.attach(params, len(r.averages())); err != nil {
		return err
	}
	for i := range params {
		if s := params[i].state; s != nil && (s.steps[0] < 0 || s.steps[0] == math.MaxInt64) {
			return fmt.Errorf("%v: restored step count %d is out of range", &params[i], s.steps[0])
		}
	}
	gradScale, err := c.clip(params)
	if err != nil {
		return err
	}
	for i := range params {
		p := &params[i]
		if p.state != nil {
			p.state.steps[0]++
		}
		r.update(p, c.learnRate[0], gradScale)
	}
	return nil
}

// clip returns the factor that brings the norm of all the gradients together within the limit.
func (c *core) clip(params []parameter) (float64, error) {
	if c.maxGradNorm == 0 {
		return 1, nil
	}
	var sum float64
	for i := range params {
		sum += params[i].grad.sumSquares()
		if math.IsNaN(sum) || math.IsInf(sum, 0) {
			for _, p := range params {
				p.grad.zero()
			}
			return 0, fmt.Errorf("%v: %w", &params[i], ErrNotFinite)
		}
	}
	return min(1, c.maxGradNorm/(math.Sqrt(sum)+1e-6)), nil
}

func nonNegative(field string, value float64) error {
	if !(value >= 0) || math.IsInf(value, 0) {
		return fmt.Errorf("%s is %v, but must be finite and 0 or more", field, value)
	}
	return nil
}

func wrap(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrNotFinite):
		return fmt.Errorf("solver: %w", err)
	}
	return fmt.Errorf("solver: %w: %w", pg.ErrInvalid, err)
}
