package main

import (
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
)

func plotAllReduce(t table, path string) error {
	if len(t.Cases) == 0 {
		return nil
	}
	p := plot.New()
	p.Title.Text, p.Y.Label.Text = "Allreduce of float32 on two processes (lower is better)", "microseconds"
	p.X.Scale, p.Y.Scale, p.Y.Tick.Marker = plot.LogScale{}, plot.LogScale{}, plot.LogTicks{Prec: -1}
	p.Legend.Top, p.Legend.Left = true, true
	p.Add(plotter.NewGrid())
	var ticks plot.ConstantTicks
	for _, name := range t.Cases {
		bytes, err := strconv.ParseFloat(name, 64)
		if err != nil {
			return err
		}
		ticks = append(ticks, plot.Tick{Value: bytes, Label: caseName(name)})
	}
	p.X.Tick.Marker = ticks
	for i, contender := range t.Contenders {
		var points plotter.XYs
		for j, name := range t.Cases {
			points = append(points, plotter.XY{X: ticks[j].Value, Y: t.value(contender, name)})
		}
		line, marks, err := plotter.NewLinePoints(points)
		if err != nil {
			return err
		}
		line.Color, marks.Color, marks.Shape = plotutil.Color(i), plotutil.Color(i), plotutil.Shape(i)
		if line.Width = vg.Points(2); !isOurs(contender) {
			line.Width, line.Dashes = vg.Points(1), plotutil.Dashes(1)
		}
		p.Add(line, marks)
		p.Legend.Add(contender, line, marks)
	}
	p.X.Max *= 2 // room for the last label
	p.X.Tick.Label.Font.Size = vg.Points(8)
	return p.Save(28*vg.Centimeter, 17*vg.Centimeter, path)
}
