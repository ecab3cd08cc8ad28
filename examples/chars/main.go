// Chars trains a character model to spell numbers. Only the touched rows of its embedding travel, and the ranks have
// unequal amounts of text, so those that finish an epoch early join the others.
//
//	go run ./examples/chars [-procs N] [-epochs N] [-hook NAME]
package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-go/lockstep/ddp"
	"github.com/lockstep-go/lockstep/ddp/solver"
	"github.com/lockstep-go/lockstep/examples/internal/kit"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/launch"
)

const batchSize, window, width = 64, 6, 16

func main() {
	options := kit.Parse(3)
	err := launch.Run(context.Background(), options.Launch, func(ctx context.Context, group *pg.Group) error {
		return train(ctx, group, options)
	})
	if err != nil {
		log.Fatal(err)
	}
}

// model predicts a character from the window before it.
type model struct {
	params       G.Nodes
	table        *G.Node
	windows      []int
	targets      []float32
	logits, loss G.Value
}

func newModel() (*model, error) {
	b, m := kit.NewBuilder(), &model{windows: make([]int, batchSize*window)}
	windows := G.NewVector(b.Graph, tensor.Int, G.WithName("windows"), G.WithShape(len(m.windows)), G.WithValue(tensor.New(tensor.WithBacking(m.windows))))
	var targets *G.Node
	targets, m.targets = b.Input("targets", batchSize, alphabetSize)
	m.table = b.Param("embedding", 0, 1, alphabetSize, width)
	x := G.Must(G.Reshape(G.Must(G.ByIndices(m.table, windows, 0)), tensor.Shape{batchSize, window * width}))
	logits := b.Linear("output", G.Must(G.Tanh(b.Linear("hidden", x, 64))), alphabetSize)
	G.Read(logits, &m.logits)
	loss := kit.CrossEntropy(logits, targets)
	G.Read(loss, &m.loss)
	m.params = b.Params
	_, err := G.Grad(loss, m.params...)
	return m, err
}

// look fills a row of the batch with the end of text, as if empty lines came before its start.
func (m *model) look(row int, text string) {
	text = strings.Repeat("\n", window) + text[max(len(text)-window, 0):]
	for i, char := range []byte(text[len(text)-window:]) {
		m.windows[row*window+i] = int(char)
	}
}

// feed asks for the characters of text at some places. The rows beyond them have no target, and so no loss.
func (m *model) feed(text string, places []int) {
	clear(m.targets)
	for row, place := range places {
		m.look(row, text[:place])
		m.targets[row*alphabetSize+int(text[place])] = 1 / float32(len(places))
	}
}

func train(ctx context.Context, group *pg.Group, options kit.Options) error {
	if err := options.Start(group); err != nil {
		return err
	}
	m, err := newModel()
	if err != nil {
		return err
	}
	adam := solver.NewAdam(solver.AdamConfig{LearnRate: 5e-3})
	vm, err := ddp.New(ctx, group, m.params, ddp.Config{Hook: options.Hook, Sparse: G.Nodes{m.table}, Solver: adam})
	if err != nil {
		return err
	}
	defer vm.Close()

	text := shard(group.Rank(), group.Size())
	for epoch := range options.Epochs {
		order := rand.New(rand.NewPCG(uint64(epoch), uint64(group.Rank()))).Perm(len(text))
		progress := kit.NewProgress(group, epoch, options.Epochs, (len(order)+batchSize-1)/batchSize)
		for places := range slices.Chunk(order, batchSize) {
			m.feed(text, places)
			vm.SetBatchWeight(float64(len(places)))
			if err := vm.RunAll(); err != nil {
				return err
			}
			if err := adam.Step(G.NodesToValueGrads(m.params)); err != nil {
				return err
			}
			progress.Step(float64(m.loss.Data().(float32)), len(places))
			vm.Reset()
		}
		// After this all ranks have the weights and Adam's state of the one that finished last.
		if err := vm.Join(ctx); err != nil {
			return err
		}
		if err := progress.End(ctx); err != nil {
			return err
		}
	}
	kit.PrintStats(group, vm.Recorder().Stats())
	if group.Rank() != 0 {
		return nil
	}
	return m.complete(vm, "seven hu", 5)
}

// complete prints text with the likeliest next few characters.
func (m *model) complete(vm *ddp.Model, text string, more int) error {
	for range more {
		m.look(0, text)
		if err := vm.Evaluate(); err != nil {
			return err
		}
		logits := m.logits.Data().([]float32)[:alphabetSize]
		text += string([]byte{byte(slices.Index(logits, slices.Max(logits)))})
	}
	fmt.Printf("completed: %q\n", text)
	return nil
}
