package mpi

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOwnAddressIsOneThatTheOthersCanDial(t *testing.T) {
	twoHosts := []string{"127.0.1.1", "192.0.2.1"}
	assert.Equal(t, "192.0.2.1", ownAddress(netip.MustParseAddr("127.0.0.1"), twoHosts).String())
	assert.Equal(t, "192.0.2.2", ownAddress(netip.MustParseAddr("192.0.2.2"), twoHosts).String())
	assert.Equal(t, "127.0.0.1", ownAddress(netip.MustParseAddr("127.0.0.1"), []string{"127.0.0.1"}).String())
}
