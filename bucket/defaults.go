package bucket

const mebibyte = 1 << 20

// DefaultCaps returns the caps, in bytes, of the first bucket and of the others on the backend
// that [pg.Group.BackendName] names. An unknown backend gets PyTorch's.
func DefaultCaps(backend string) (first, rest int) {
	switch backend {
	case "shm", "tcp", "shm/tcp":
		return mebibyte, 4 * mebibyte
	default:
		return mebibyte, 25 * mebibyte
	}
}
