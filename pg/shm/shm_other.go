//go:build !linux

package shm

import (
	"context"
	"runtime"

	"github.com/lockstep-go/lockstep/pg"
)

func connect(context.Context, pg.Config) (pg.Backend, error) {
	return nil, &pg.Error{Class: pg.ErrUnsupported, Reason: "the shm backend needs Linux; use tcp on " + runtime.GOOS}
}

func advertise() (address string, stop func() error) { return "", func() error { return nil } }

func reachable(context.Context, string) bool { return false }
