package tcp_test

import (
	"testing"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

func TestConformance(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: tcp.Connector{}}, pgtest.Options{})
}
