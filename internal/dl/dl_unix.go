//go:build (linux || darwin) && (amd64 || arm64)

package dl

import "github.com/ebitengine/purego"

var errPlatform error

func open(name string, global bool) (uintptr, error) {
	scope := purego.RTLD_LOCAL
	if global {
		scope = purego.RTLD_GLOBAL
	}
	return purego.Dlopen(name, purego.RTLD_NOW|scope)
}

func lookup(handle uintptr, name string) (uintptr, error) { return purego.Dlsym(handle, name) }

func register(fn any, address uintptr) { purego.RegisterFunc(fn, address) }
