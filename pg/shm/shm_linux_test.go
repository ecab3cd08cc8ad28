package shm_test

import (
	"testing"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/shm"
)

func TestConformance(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: shm.Connector{}}, pgtest.Options{})
}
