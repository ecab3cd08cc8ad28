package main

import (
	"fmt"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// mlp is a ReLU network with a cross-entropy loss, fed random data.
type mlp struct {
	graph          *G.ExprGraph
	params         G.Nodes
	loss           G.Value
	images, labels []float32
	classes        int
}

func newMLP(batch int, widths ...int) (*mlp, error) {
	m := &mlp{graph: G.NewGraph(), classes: widths[len(widths)-1]}
	m.images, m.labels = make([]float32, batch*widths[0]), make([]float32, batch*m.classes)
	matrix := func(name string, rows, columns int, fill G.NodeConsOpt) *G.Node {
		return G.NewMatrix(m.graph, tensor.Float32, G.WithName(name), G.WithShape(rows, columns), fill)
	}
	input := func(name string, data []float32) *G.Node {
		return matrix(name, batch, len(data)/batch, G.WithValue(tensor.New(tensor.WithShape(batch, len(data)/batch), tensor.WithBacking(data))))
	}
	h := input("images", m.images)
	for layer, width := range widths[1:] {
		if layer > 0 {
			h = G.Must(G.Rectify(h))
		}
		w := matrix(fmt.Sprint("w", layer), widths[layer], width, G.WithInit(G.GlorotU(1)))
		b := matrix(fmt.Sprint("b", layer), 1, width, G.WithInit(G.Zeroes()))
		h, m.params = G.Must(G.BroadcastAdd(G.Must(G.Mul(h, w)), b, nil, []byte{0})), append(m.params, w, b)
	}
	likelihood := G.Must(G.HadamardProd(G.Must(G.LogSoftMax(h)), input("labels", m.labels)))
	cost := G.Must(G.Neg(G.Must(G.Mean(G.Must(G.Sum(likelihood, 1))))))
	G.Read(cost, &m.loss)
	_, err := G.Grad(cost, m.params...)
	return m, err
}

// learntLoss lies between the loss of guessing, 2.3, and that of knowing how common each class is, 0.9.
const learntLoss = 1.9

// nextBatch makes noise, with labels of which four in five are 0, so that there is something to learn.
func (m *mlp) nextBatch() error {
	for i := range m.images {
		m.images[i] = rand.Float32()
	}
	clear(m.labels)
	for row := range slices.Chunk(m.labels, m.classes) {
		if rand.IntN(5) > 0 {
			row[0] = 1
		} else {
			row[rand.IntN(m.classes)] = 1
		}
	}
	return nil
}
