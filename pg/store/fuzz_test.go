package store

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func encoded(write func(encoder)) []byte {
	var buffer bytes.Buffer
	out := encoder{bufio.NewWriter(&buffer)}
	write(out)
	_ = out.Flush() // a bytes.Buffer takes everything
	return buffer.Bytes()
}

// FuzzServer sends any bytes to a server, which must neither crash nor hang, must keep within the limits, and must
// then serve the next client.
func FuzzServer(f *testing.F) {
	keys, value := []string{"/k", "/q"}, []byte("12")
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Add([]byte("LSA1" + string(make([]byte, 64))))
	for _, write := range []func(encoder){
		func(e encoder) {
			e.query(querySet).key("/k").blob(value).query(queryGet).key("/k").query(queryDelete).key("/k")
		},
		func(e encoder) { e.query(queryAppend).key("/k").blob(value).query(queryAdd).key("/k").i64(-1) },
		func(e encoder) { e.query(queryCompareSet).key("/k").blob(nil).blob(value).query(queryCheck).keys(keys) },
		func(e encoder) { e.query(queryMultiSet).count(1).key("/k").blob(value).query(queryMultiGet).keys(keys) },
		func(e encoder) { e.query(queryWait).keys(keys).query(queryCancelWait).query(queryWait).keys(keys) },
		func(e encoder) {
			e.query(queryPush).key("/q").blob(value).query(queryWait).keys(keys[1:]).query(queryPop).key("/q")
		},
		func(e encoder) { e.query(queryQueueLen).key("/q").query(queryListKeys).query(queryNumKeys) },
		func(e encoder) { e.query(queryBarrier).key("/b").i64(1).query(queryBarrier).key("/b").i64(3) },
		func(e encoder) { e.query(queryPing).u32(7).query(querySet).key("/k").i64(-1) },
	} {
		f.Add(encoded(func(e encoder) { write(e.query(queryValidate).u32(validateMagic)) }))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		s := newServer(TCPConfig{})
		var running sync.WaitGroup
		accept := func() net.Conn {
			near, far := net.Pipe()
			running.Go(func() { s.serve(far) })
			return near
		}
		stray := accept()
		running.Go(func() { _, _ = io.Copy(io.Discard, stray) })
		_, _ = stray.Write(input) // the server may hang up midway
		stray.Close()
		running.Wait()

		require.Zero(t, s.clients)
		require.Empty(t, s.popTurn)
		require.Empty(t, s.content.wakers)
		for key, value := range s.content.table.values {
			require.LessOrEqual(t, len(key), MaxKeyBytes+len(wirePrefix))
			require.LessOrEqual(t, len(value), len(input)+len("-9223372036854775808"))
		}
		next, err := introduce(t.Context(), accept(), TCPConfig{})
		require.NoError(t, err)
		next.raw.Close()
		running.Wait()
	})
}
