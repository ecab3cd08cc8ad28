package replay

import (
	"slices"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// Remember notes where each gradient is not zero, as the user is about to get it. If those places are zero at the next
// pass, a solver has zeroed the gradient, and the pass need not read all of it to find that out. Should someone have
// zeroed only a part, the pass still adds to the rest, though it may round the sums otherwise than gorgonia would.
func (p *Program) Remember(gradients [][]byte) {
	for _, s := range p.steps {
		if !s.direct() {
			continue
		}
		gradient := gradients[s.params[0]]
		s.witnesses = s.witnesses[:0]
		for start := 0; start < len(gradient); start += len(gradient)/witnessCount + 1 {
			near := gradient[start:min(start+witnessReach, len(gradient))]
			if at := slices.IndexFunc(near, func(b byte) bool { return b != 0 }); at >= 0 {
				s.witnesses = append(s.witnesses, start+at)
			}
		}
	}
}

// Witnesses are sought in this many places, for this many bytes from each.
const witnessCount, witnessReach = 8, 1024

// direct reports whether s is one parameter's gradient, which nothing else reads and which can be added where it belongs.
func (s *step) direct() bool {
	return s.fast != nil && s.fast.addTo != nil && len(s.params) == 1 && len(s.consumers) == 0 && len(s.node.DerivOf()) == 1
}

// addDirectly computes a direct gradient in place. Only in memory that is zero does that round as a separate addition would.
func (s *step) addDirectly(gradients [][]byte) bool {
	if !s.direct() {
		return false
	}
	dst := gradients[s.params[0]]
	a, b, ok := s.plainOperands()
	if !ok || len(dst) != s.shape.TotalSize()*int(s.dtype.Size()) || !s.zeroed(dst) {
		return false
	}
	s.fast.addTo(dst, a, b)
	return true
}

func (s *step) zeroed(gradient []byte) bool {
	witnesses := s.witnesses
	if s.witnesses = s.witnesses[:0]; len(witnesses) == 0 {
		return inspect.AllZero(gradient)
	}
	return !slices.ContainsFunc(witnesses, func(at int) bool { return gradient[at] != 0 })
}
