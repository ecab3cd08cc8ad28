package cuda

import (
	"reflect"

	"github.com/lockstep-go/lockstep/internal/dl"
)

// Bind fills a struct of funcs from a library. Each field's tag c names its symbol, and a field that is also
// tagged optional stays nil where the library lacks it. Tests read the same tags to check the headers' prototypes.
func Bind[T any](library *dl.Library, functions *T) error {
	for field, value := range reflect.ValueOf(functions).Elem().Fields() {
		err := library.Bind(value.Addr().Interface(), field.Tag.Get("c"))
		if err != nil && field.Tag.Get("optional") == "" {
			return err
		}
	}
	return nil
}
