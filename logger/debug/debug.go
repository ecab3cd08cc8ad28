// Package debug lets you look into a running rank over HTTP.
//
// It imports net/http/pprof, which also adds its routes to http.DefaultServeMux.
package debug

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"net/url"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/logger"
	"github.com/lockstep-go/lockstep/pg"
)

// The links are relative, so that they work below any prefix.
const index = `<!DOCTYPE html>
<title>Lockstep</title>
<ul>
<li><a href="stats">stats</a>: each model's statistics
<li><a href="flight">flight</a>: this rank's latest calls
<li><a href="debug/pprof/">debug/pprof</a>: profiles, and every goroutine's stack
</ul>
`

// Handler returns these routes for one rank, to which you may add your own:
//
//	/stats         a JSON array of each recorder's logger.Stats
//	/flight        g's flight recorder, as logger.WriteFlight writes it
//	/debug/pprof/  the routes of net/http/pprof
//
// None of them communicates, so they answer while a collective hangs. They ask for no password:
// use Serve, or mount them behind your own checks with http.StripPrefix.
func Handler(g *pg.Group, recorders ...*logger.Recorder) *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, index) })
	mux.Handle("GET /stats", jsonRoute(func(w io.Writer) error {
		stats := make([]logger.Stats, len(recorders))
		for i, r := range recorders {
			stats[i] = r.Stats()
		}
		return json.NewEncoder(w).Encode(stats)
	}))
	mux.Handle("GET /flight", jsonRoute(func(w io.Writer) error { return logger.WriteFlight(w, g) }))
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/cmdline", pprof.Cmdline)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	return mux
}

type jsonRoute func(io.Writer) error

func (write jsonRoute) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if err := write(w); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// A Server serves a handler on loopback.
type Server struct {
	url     string
	server  http.Server
	serving errgroup.Group
}

// Serve serves h on a port of 127.0.0.1, or on a free one if port is 0, until Close. Ranks on one host need
// a port each. It refuses requests addressed to any other host name, which is how a web page could reach it.
func Serve(port int, h http.Handler) (*Server, error) {
	if h == nil {
		return nil, fmt.Errorf("debug: %w: the handler is nil", pg.ErrInvalid)
	}
	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(port)))
	if err != nil {
		return nil, fmt.Errorf("debug: %w", err)
	}
	s := &Server{url: "http://" + listener.Addr().String()}
	s.server.Handler, s.server.ReadHeaderTimeout = loopbackOnly(h), 10*time.Second
	s.serving.Go(func() error {
		if err := s.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return fmt.Errorf("debug: %w", err)
		}
		return nil
	})
	return s, nil
}

func loopbackOnly(h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		host := (&url.URL{Host: r.Host}).Hostname()
		if address, _ := netip.ParseAddr(host); host != "localhost" && !address.IsLoopback() {
			http.Error(w, "address this server as localhost or 127.0.0.1", http.StatusMisdirectedRequest)
			return
		}
		h.ServeHTTP(w, r)
	}
}

// URL returns where the server listens, as in "http://127.0.0.1:6060".
func (s *Server) URL() string { return s.url }

// Close stops the server and cuts its connections.
func (s *Server) Close() error { return errors.Join(s.server.Close(), s.serving.Wait()) }
