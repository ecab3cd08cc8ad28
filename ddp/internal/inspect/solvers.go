package inspect

import (
	"reflect"

	G "gorgonia.org/gorgonia"
)

func solverField(s G.Solver, name string) reflect.Value {
	return reflect.ValueOf(s).Elem().FieldByName(name)
}

// LearnRate returns the rate of one of gorgonia's solvers.
func LearnRate(s G.Solver) *float64 { return addressOf[float64](solverField(s, "eta"), "eta") }

// AdamSteps returns the number of steps that s has taken.
func AdamSteps(s *G.AdamSolver) *int { return field[int](s, "iter") }

// SolverCache returns the places of the two values that one of gorgonia's solvers keeps for each position in its list
// of parameters. A solver that has taken no step gets n positions, whose values are nil for the caller to fill.
func SolverCache(s G.Solver, n int) [][2]*G.Value {
	private := solverField(s, "cache")
	cache := reflect.NewAt(private.Type(), private.Addr().UnsafePointer()).Elem()
	if cache.IsNil() {
		cache.Set(reflect.MakeSlice(cache.Type(), n, n))
	}
	places := make([][2]*G.Value, cache.Len())
	for i := range places {
		entry := cache.Index(i)
		if entry.IsNil() {
			entry.Set(reflect.New(entry.Type().Elem()))
		}
		for j, name := range []string{"Value", "d"} {
			places[i][j] = addressOf[G.Value](entry.Elem().FieldByName(name), name)
		}
	}
	return places
}
