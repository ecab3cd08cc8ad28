package solver

import (
	"errors"

	"gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/internal/kernel"
)

// SGDConfig configures NewSGD. Step reports a value that is out of range.
type SGDConfig struct {
	LearnRate   float64 // 0 means 0.001
	Momentum    float64
	Nesterov    bool    // needs Momentum
	WeightDecay float64 // times the weight, is added to the gradient
	MaxGradNorm float64 // the gradients of one Step are scaled to at most this joint L2 norm; 0 means no limit
}

// SGD is stochastic gradient descent, as torch.optim.SGD defines it. Make one with NewSGD.
type SGD struct {
	core core
	rule sgdRule
}

// NewSGD returns a solver that has taken no step.
func NewSGD(c SGDConfig) *SGD {
	return &SGD{core: newCore(c.LearnRate, c.MaxGradNorm), rule: sgdRule(c)}
}

// Step updates the given parameters in place and zeroes their gradients. After an error no weight has changed.
func (s *SGD) Step(model []gorgonia.ValueGrad) error { return wrap(s.core.step(&s.rule, model)) }

// LearnRate returns the rate that the next Step will use.
func (s *SGD) LearnRate() float64 { return s.core.learnRate[0] }

// SetLearnRate sets the rate for later steps. Here 0 means 0.
func (s *SGD) SetLearnRate(rate float64) { s.core.learnRate[0] = rate }

// State implements Stateful. With momentum, each parameter has the arrays "step" and "momentum_buffer".
func (s *SGD) State(params gorgonia.Nodes) ([]Array, error) { return s.core.state(&s.rule, params) }

type sgdRule SGDConfig

func (r *sgdRule) validate() error {
	if r.Nesterov && r.Momentum == 0 {
		return errors.New("with Nesterov set, Momentum must be above 0")
	}
	return errors.Join(nonNegative("Momentum", r.Momentum), nonNegative("WeightDecay", r.WeightDecay))
}

func (r *sgdRule) averages() []string {
	if r.Momentum == 0 {
		return nil
	}
	return []string{"momentum_buffer"}
}

func (r *sgdRule) update(p *parameter, learnRate, gradScale float64) {
	var velocity floats
	if p.state != nil {
		velocity = p.state.averages[0]
	}
	if p.weights.f32 != nil {
		stepSGD(r, learnRate, gradScale, p.weights.f32, p.grad.f32, velocity.f32)
	} else {
		stepSGD(r, learnRate, gradScale, p.weights.f64, p.grad.f64, velocity.f64)
	}
}

func stepSGD[T float32 | float64](r *sgdRule, learnRate, gradScale float64, weights, grad, velocity []T) {
	k := kernel.SGD[T]{
		GradScale:   T(gradScale),
		WeightDecay: T(r.WeightDecay),
		Momentum:    T(r.Momentum),
		LearnRate:   T(learnRate),
		Nesterov:    r.Nesterov,
	}
	k.Step(weights, grad, velocity)
}
