package main

import (
	"fmt"
	"math"
	"strconv"

	"gonum.org/v1/gonum/stat"
)

// costModel fits the TCP backend's two-rank times, and extrapolates along its algorithm for large messages to one rank
// a host. Each rank compares signatures in log2(N) rounds, then sends 2(N-1)/N of the bytes in messages to every other.
func (r results) costModel() string {
	t := r.table("allreduce")
	var sizes, times, weights []float64
	for _, name := range t.Cases {
		bytes, err := strconv.ParseFloat(name, 64)
		if micros := t.value(ourTCP, name); err == nil && !math.IsNaN(micros) {
			sizes, times, weights = append(sizes, bytes), append(times, micros), append(weights, 1/(micros*micros)) // relative error
		}
	}
	if len(sizes) < 2 {
		return ""
	}
	perMessage, perByte := stat.LinearRegression(sizes, times, weights, false)
	worst := 0.0
	for i := range sizes {
		worst = max(worst, math.Abs((perMessage+perByte*sizes[i])/times[i]-1))
	}
	var rows [][]string
	for n := 8.0; n <= 1024; n *= 2 {
		row := []string{fmt.Sprint(n)}
		for _, gigabits := range []float64{100, 10, 1} {
			micros := perMessage*(math.Log2(n)+2*(n-1)) + max(perByte, 8e-3/gigabits)*25*mib*2*(n-1)/n
			row = append(row, figure(micros/1e3))
		}
		rows = append(rows, row)
	}
	return section("A model, not a measurement: 25 MiB over TCP, milliseconds", []string{"Ranks", "100 Gbit/s", "10 Gbit/s", "1 Gbit/s"}, rows) +
		fmt.Sprintf("\nFitted: %s µs a message and %s ns a byte, within %.0f%% of each two-rank time.\n", figure(perMessage), figure(perByte*1e3), 100*worst)
}
