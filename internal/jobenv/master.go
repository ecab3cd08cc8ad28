package jobenv

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/lockstep-go/lockstep/pg/store"
)

// A Master is the host and port of a job's store.
type Master struct {
	Host string
	Port int
}

// ParseMaster reads HOST:PORT, or a HOST with the default port.
func ParseMaster(text string) (Master, error) {
	if _, err := netip.ParseAddr(text); err == nil {
		return Master{text, DefaultPort}, nil
	}
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port, err = net.SplitHostPort(text + ":" + strconv.Itoa(DefaultPort))
	}
	number, notNumber := strconv.ParseUint(port, 10, 16)
	if err != nil || notNumber != nil || host == "" || number == 0 {
		return Master{}, fmt.Errorf("%.80q is not HOST or HOST:PORT", text)
	}
	return Master{host, int(number)}, nil
}

func (m Master) String() string { return net.JoinHostPort(m.Host, strconv.Itoa(m.Port)) }

// IsLoopback reports whether the host is loopback by its very spelling, on whichever machine it is read.
func (m Master) IsLoopback() bool {
	address, _ := netip.ParseAddr(m.Host) // a name gives the zero address
	return m.Host == "localhost" || address.IsLoopback()
}

// IsName reports whether the host must be looked up, and so may mean different addresses on different machines.
func (m Master) IsName() bool {
	_, err := netip.ParseAddr(m.Host)
	return err != nil && !m.IsLoopback()
}

// Serve starts the store where the other hosts will look for it. That is the address asked for, with one exception:
// many systems resolve their own name to loopback while others resolve it to an interface that cannot be told from
// here. Such a name means all interfaces, provided that strangers are kept out or the user has opted out.
func (m Master) Serve(ctx context.Context, trust store.TCPConfig, manyHosts bool) (*store.Server, error) {
	if m.IsName() {
		addresses, err := resolvePatiently(ctx, m.Host)
		if err != nil {
			return nil, err
		}
		// Prefer an address that others can reach, and then IPv4, as the resolver's own choice would.
		outward := slices.DeleteFunc(slices.Clone(addresses), netip.Addr.IsLoopback)
		switch {
		case len(outward) > 0:
			m.Host = outward[max(0, slices.IndexFunc(outward, func(a netip.Addr) bool { return a.Unmap().Is4() }))].Unmap().String()
		case manyHosts || trust != store.TCPConfig{}:
			m.Host = ""
		}
	}
	return store.Listen(m.String(), trust)
}

// CheckProtected lets a client foresee that Serve will refuse, and so spares it waiting for a store that never comes.
func (m Master) CheckProtected(ctx context.Context, trust store.TCPConfig, manyHosts bool) error {
	if trust != (store.TCPConfig{}) || m.IsLoopback() {
		return nil
	}
	if !manyHosts {
		addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", m.Host) // dialling reports a name that is not found
		if !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !a.IsLoopback() }) {
			return nil
		}
	}
	return fmt.Errorf("the store is to be at %v, but %w", m, store.ErrUnprotected)
}

// resolvePatiently waits for a name, since a pod's own can appear in the DNS after the pod has started.
func resolvePatiently(ctx context.Context, host string) ([]netip.Addr, error) {
	for {
		addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err == nil {
			return addresses, nil
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(500 * time.Millisecond):
		}
	}
}

// WithMaster returns an environment in which m, unless it is zero, stands for MASTER_ADDR and MASTER_PORT.
func (e Env) WithMaster(m Master) Env {
	if m == (Master{}) {
		return e
	}
	return func(name string) string {
		return cmp.Or(map[string]string{"MASTER_ADDR": m.Host, "MASTER_PORT": strconv.Itoa(m.Port)}[name], e(name))
	}
}
