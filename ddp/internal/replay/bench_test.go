package replay

import (
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp/internal/models"
)

// BenchmarkPass compares a forward and backward pass with the tape machine's.
func BenchmarkPass(b *testing.B) {
	for name, build := range map[string]func(*models.Net) *models.Net{
		"mlp":     func(n *models.Net) *models.Net { return n.Classifier(64, 784, 1024, 1024, 10) },
		"convnet": func(n *models.Net) *models.Net { return n.ConvNet(64) },
		"lstm":    func(n *models.Net) *models.Net { return n.LSTM(64) },
	} {
		b.Run(name+"/replay", func(b *testing.B) {
			net := build(models.New(tensor.Float32, 1))
			net.Feed(0)
			h := compile(b, net)
			b.ReportAllocs()
			for b.Loop() {
				h.train(b)
				for _, grad := range h.pass.Gradients {
					clear(grad)
				}
			}
		})
		b.Run(name+"/tape", func(b *testing.B) {
			net := build(models.New(tensor.Float32, 1))
			net.Feed(0)
			tape := G.NewTapeMachine(net.Graph, G.BindDualValues(net.Params...))
			b.ReportAllocs()
			for b.Loop() {
				require.NoError(b, tape.RunAll())
				tape.Reset()
			}
		})
	}
}
