package models

import (
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Zoo returns a builder for each kind of model, by name.
func Zoo() map[string]func(n *Net, batch int) *Net {
	return map[string]func(*Net, int) *Net{
		"mlp":        (*Net).MLP,
		"classifier": func(n *Net, batch int) *Net { return n.Classifier(batch, 70, 130, 10) },
		"convnet":    (*Net).ConvNet,
		"embedding":  (*Net).Embedding,
		"lstm":       (*Net).LSTM,
		"tied":       (*Net).Tied,
		"attention":  (*Net).Attention,
		"logistic":   (*Net).Logistic,
	}
}

// MLP is a regression with three dense layers.
func (n *Net) MLP(batch int) *Net { return n.Fit(n.Layers(n.Input("x", batch, 6), 12, 9, 3)) }

// Classifier is an MLP with a cross-entropy loss. The first width is that of the input.
func (n *Net) Classifier(batch int, widths ...int) *Net {
	n.Out = n.Layers(n.Input("x", batch, widths[0]), widths[1:]...)
	losses := G.Must(G.HadamardProd(G.Must(G.LogSoftMax(n.Out)), n.Input("y", n.Out.Shape()...)))
	return n.Minimise(G.Must(G.Neg(G.Must(G.Mean(losses)))))
}

// ConvNet has two convolutions, and BatchNorm on images and on a matrix.
func (n *Net) ConvNet(batch int) *Net {
	h := n.Input("x", batch, 2, 8, 8)
	for i, channels := range []int{3, 4} {
		filter := n.Param(fmt.Sprint("filter", i), 0.3, channels, h.Shape()[1], 3, 3)
		h = G.Must(G.Conv2d(h, filter, tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
		h = G.Must(G.Rectify(n.Norm(fmt.Sprint(i), h)))
		h = G.Must(G.MaxPool2D(h, tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}))
	}
	h = n.Norm("2", n.Linear("1", G.Must(G.Reshape(h, tensor.Shape{batch, 16})), 5))
	return n.Fit(n.Linear("2", G.Must(G.Tanh(h)), 2))
}

// Embedding looks rows up in its first parameter, a table of 400 of which Feed uses ten.
func (n *Net) Embedding(batch int) *Net {
	tokens := G.NewVector(n.Graph, tensor.Int, G.WithShape(batch), G.WithName("tokens"))
	n.Inputs = append(n.Inputs, tokens)
	rows := G.Must(G.ByIndices(n.Param("table", 1, 400, 8), tokens, 0))
	return n.Fit(n.Linear("1", G.Must(G.Tanh(rows)), 3))
}

// LSTM is one cell, unrolled over three steps.
func (n *Net) LSTM(batch int) *Net {
	const in, width = 4, 5
	var gates [4]func(x, h *G.Node) *G.Node
	for i, name := range []string{"i", "f", "o", "c"} {
		w, u, b := n.Param("w"+name, 0.5, in, width), n.Param("u"+name, 0.5, width, width), n.Param("b"+name, 0.1, 1, width)
		gates[i] = func(x, h *G.Node) *G.Node {
			sum := G.Must(G.Add(G.Must(G.Mul(x, w)), G.Must(G.Mul(h, u))))
			return G.Must(G.BroadcastAdd(sum, b, nil, []byte{0}))
		}
	}
	h, cell := n.Input("h", batch, width), n.Input("cell", batch, width)
	for t := range 3 {
		x := n.Input(fmt.Sprint("x", t), batch, in)
		gated := func(gate int, v *G.Node) *G.Node {
			return G.Must(G.HadamardProd(G.Must(G.Sigmoid(gates[gate](x, h))), v))
		}
		cell = G.Must(G.Add(gated(1, cell), gated(0, G.Must(G.Tanh(gates[3](x, h))))))
		h = gated(2, G.Must(G.Tanh(cell)))
	}
	return n.Fit(h)
}

// Tied uses one weight twice, once transposed. It also has two parameters with one gradient
// node, and scalar, concatenated and sliced parameters.
func (n *Net) Tied(batch int) *Net {
	tied := n.Param("tied", 0.4, 6, 6)
	h := G.Must(G.Tanh(G.Must(G.Mul(n.Input("x", batch, 6), tied))))
	h = G.Must(G.Mul(h, G.Must(G.Transpose(tied))))
	h = G.Must(G.Mul(h, G.Must(G.Add(n.Param("left", 0.3, 6, 6), n.Param("right", 0.3, 6, 6)))))
	h = G.Must(G.Mul(h, n.Param("gain", 1)))
	h = G.Must(G.Mul(h, G.Must(G.Concat(1, n.Param("head", 0.4, 6, 2), n.Param("tail", 0.4, 6, 3)))))
	return n.Fit(G.Must(G.Mul(h, G.Must(G.Slice(n.Param("sliced", 0.4, 8, 4), G.S(1, 6))))))
}

// Attention is one head over the rows of the batch.
func (n *Net) Attention(batch int) *Net {
	x := n.Input("x", batch, 6)
	scores := G.Must(G.Mul(n.Linear("q", x, 4), G.Must(G.Transpose(n.Linear("k", x, 4)))))
	return n.Fit(G.Must(G.Mul(G.Must(G.SoftMax(scores)), n.Linear("v", x, 3))))
}

// Logistic uses G.BinaryXent, which removes a node from the graph.
func (n *Net) Logistic(batch int) *Net {
	n.Out = G.Must(G.Sigmoid(n.Layers(n.Input("x", batch, 6), 7, 1)))
	return n.Minimise(G.Must(G.Mean(G.Must(G.BinaryXent(n.Out, G.Must(G.Sigmoid(n.Input("y", batch, 1))))))))
}
