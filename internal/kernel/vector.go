package kernel

// Scale sets dst to src*factor. They have one length, and may be the same slice.
func Scale[T float32 | float64](dst, src []T, factor T) {
	sameLength(len(dst), len(src))
	for i, x := range src {
		dst[i] = canonical(x * factor)
	}
}

// Add adds src to dst. They have one length.
func Add[T float32 | float64](dst, src []T) {
	sameLength(len(dst), len(src))
	for i, x := range src {
		dst[i] = canonical(dst[i] + x)
	}
}

// AllFinite reports whether s holds no NaN and no infinity.
func AllFinite[T float32 | float64](s []T) bool {
	for _, x := range s {
		if x-x != 0 {
			return false
		}
	}
	return true
}
