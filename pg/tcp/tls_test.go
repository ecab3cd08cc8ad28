package tcp_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/tcp"
)

// selfSigned returns a configuration for loopback that trusts its own new certificate and no other.
func selfSigned(t *testing.T) *tls.Config {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
}

// TLS takes the path that systems other than Linux always take.
func TestConformanceUnderTLS(t *testing.T) {
	pgtest.TestBackend(t, pg.Config{Backend: tcp.Connector{}, TLS: selfSigned(t)}, pgtest.Options{Sizes: []int{3}})
}

func TestTLSIsMutual(t *testing.T) {
	trusted, other := selfSigned(t), selfSigned(t)
	for name, odd := range map[string]*tls.Config{
		"no certificate":      {RootCAs: trusted.RootCAs},
		"another certificate": {RootCAs: trusted.RootCAs, Certificates: other.Certificates},
		"another authority":   {RootCAs: other.RootCAs, Certificates: trusted.Certificates},
		"no TLS":              nil,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			errs := pgtest.Errors(t.Context(), pg.Config{Size: 2, Backend: varied(func(c *pg.Config) {
				c.TLS = []*tls.Config{trusted, odd}[c.Rank]
			})}, countRanks)
			for _, err := range errs {
				assert.ErrorContains(t, err, "rank 1 cannot connect to rank 0")
			}
		})
	}
}

func TestTLSNeedsItsOwnAuthority(t *testing.T) {
	err := run(t, 2, varied(func(c *pg.Config) { c.TLS = new(tls.Config) }), countRanks)
	assert.ErrorIs(t, err, pg.ErrInvalid)
}
