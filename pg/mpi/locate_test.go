package mpi

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestStoreListensOnlyWhereItMust(t *testing.T) {
	for _, c := range []struct{ otherHost, master, listen, dial string }{
		{"first", "192.0.2.1", "127.0.0.1", "127.0.0.1"},
		{"second", "192.0.2.1", "192.0.2.1", "192.0.2.1"},
		{"second", "2001:db8::1", "2001:db8::1", "2001:db8::1"},
		{"second", "first-ib", "", "first-ib"},
		{"second", "", "", "first"},
	} {
		listen, dial := storeHosts([]string{"first", c.otherHost}, c.master)
		assert.Equal(t, [2]string{c.listen, c.dial}, [2]string{listen, dial}, "%+v", c)
	}
}

func TestOwnAddressIsOneThatTheOthersCanDial(t *testing.T) {
	twoHosts := []string{"127.0.1.1", "192.0.2.1"}
	assert.Equal(t, "192.0.2.1", ownAddress(netip.MustParseAddr("127.0.0.1"), twoHosts).String())
	assert.Equal(t, "192.0.2.2", ownAddress(netip.MustParseAddr("192.0.2.2"), twoHosts).String())
	assert.Equal(t, "127.0.0.1", ownAddress(netip.MustParseAddr("127.0.0.1"), []string{"127.0.0.1"}).String())
}
