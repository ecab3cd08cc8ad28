package bucket

const mebibyte = 1 << 20

// DefaultCaps returns the caps, in bytes, of the first bucket and of the others, for that many ranks on the backend
// that [pg.Group.BackendName] names. An unknown backend gets PyTorch's. Later releases may tune them.
func DefaultCaps(backend string, ranks int) (first, rest int) {
	const pytorch = 25 * mebibyte
	switch backend {
	case "shm":
		return mebibyte, 4 * mebibyte
	case "tcp", "shm/tcp":
		// The last bucket is never hidden, so it should be small; but each is cut into one message for every rank.
		return mebibyte, min(max(ranks, 4), 100) * (pytorch / 100)
	default:
		return mebibyte, pytorch
	}
}
