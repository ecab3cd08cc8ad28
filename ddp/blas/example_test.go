package blas_test

import (
	"log"

	"github.com/lockstep-go/lockstep/ddp/blas"
)

func ExampleUseNative() {
	if name, err := blas.UseNative(); err != nil {
		log.Println("matrix products stay in Go:", err)
	} else {
		log.Println("matrix products run on", name)
	}
	// Output:
}
