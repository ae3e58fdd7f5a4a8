// Package admin is the local API between a running server and the commands. It
// is JSON over HTTP, on a Unix socket that only the server's user can open.
package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/unixsock"
)

// Module serves every Route in the graph on the data directory's admin socket.
var Module = fx.Module("admin", fx.Invoke(serve))

// Route is one endpoint. Pattern is a path, or any pattern of http.ServeMux.
type Route struct {
	Pattern string
	Handler http.Handler
}

// Out adds a Route to the socket.
type Out struct {
	fx.Out
	Route Route `group:"admin"`
}

// Outs adds several.
type Outs struct {
	fx.Out
	Routes []Route `group:"admin,flatten"`
}

type params struct {
	fx.In
	Lifecycle fx.Lifecycle
	Dir       datadir.Dir
	Log       *slog.Logger
	Routes    []Route `group:"admin"`
}

func serve(p params) {
	var server *Server
	p.Lifecycle.Append(fx.StartStopHook(func() (err error) {
		server, err = Listen(p.Dir.AdminSocket(), p.Routes, p.Log)
		return err
	}, func(ctx context.Context) { server.Close(ctx) }))
}

// Server answers on an admin socket.
type Server struct {
	http   *http.Server
	cancel context.CancelFunc
	done   chan struct{}
}

// Listen serves the routes on the socket at path until Close.
func Listen(path string, routes []Route, log *slog.Logger) (*Server, error) {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		writeError(w, http.StatusNotFound, fmt.Errorf("the running server does not offer %s: it is another version, or runs without that part", r.URL.Path))
	})
	for _, route := range routes {
		mux.Handle(route.Pattern, route.Handler)
	}
	listener, err := unixsock.Listen(path)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{cancel: cancel, done: make(chan struct{}), http: &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelError),
	}}
	go func() {
		defer close(s.done)
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("The admin socket stopped answering", "error", err)
		}
	}()
	return s, nil
}

// Close cancels the running requests and gives them a moment to answer. A
// client that has stopped reading does not hold it up.
func (s *Server) Close(ctx context.Context) {
	s.cancel()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		_ = s.http.Close()
	}
	<-s.done
}
