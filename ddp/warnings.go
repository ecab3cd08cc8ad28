package ddp

import (
	"fmt"
	"log"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"gorgonia.org/gorgonia"

	"github.com/lockstep-go/lockstep/ddp/internal/inspect"
)

// warnings tells, once each, of things in a graph that make training wrong without making it fail.
type warnings struct {
	log   *zap.Logger
	given map[string]bool
}

// newWarnings falls back on the standard logger's output, since a program that has no Logger must hear of these too.
func newWarnings(configured *zap.Logger, rank int) warnings {
	w := warnings{log: zap.NewNop(), given: make(map[string]bool)}
	switch {
	case configured != nil:
		w.log = configured.With(zap.Int("rank", rank))
	case rank == 0:
		encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{NameKey: "name", MessageKey: "message", ConsoleSeparator: " "})
		w.log = zap.New(zapcore.NewCore(encoder, zapcore.AddSync(log.Writer()), zap.WarnLevel)).Named("ddp: warning:")
	}
	return w
}

func (w warnings) give(message string, fields ...zap.Field) {
	if key := fmt.Sprint(message, fields); !w.given[key] {
		w.given[key] = true
		w.log.Warn(message, fields...)
	}
}

func (w warnings) checkDropout(op gorgonia.Op) {
	if p := inspect.DropProbability(op); p != 0.5 {
		w.give("gorgonia's Dropout has a wrong gradient unless its probability is 0.5; multiply by a mask instead",
			zap.Float64("probability", p))
	}
}

// checkDynamic looks at a graph that the caller has run.
func (w warnings) checkDynamic(g *gorgonia.ExprGraph, holdsNorms bool) {
	for _, n := range g.AllNodes() {
		if inspect.KindOf(n) == inspect.Dropout {
			w.checkDropout(n.Op())
		}
		if _, norm := n.Op().(*gorgonia.BatchNormOp); norm && !holdsNorms {
			w.give("each rank keeps its own running statistics for a BatchNorm that was not in the parameters' graph at New")
		}
	}
}
