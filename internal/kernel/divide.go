package kernel

// Divide sets dst to sums divided by count, with the bits of an Avg. It may overwrite sums, which may be dst.
func Divide[T float](dst, sums []T, count int) {
	if count&(count-1) != 0 { // Only a power of two has an exact reciprocal.
		for i := range sums {
			sums[i] /= T(count)
		}
		count = 1
	}
	Scale(dst, sums, 1/T(count)) // Even by 1, it gives every NaN the same bits.
}
