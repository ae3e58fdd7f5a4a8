package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/postern-project/postern/host/unixsock"
)

const (
	// startWait lets a command that was run a moment too early succeed.
	startWait = 2 * time.Second
	closeWait = 2 * time.Second
)

// Server answers on an admin socket.
type Server struct {
	http    *http.Server
	started time.Time
	cancel  context.CancelFunc
	serving sync.WaitGroup

	early   *http.ServeMux // answers before mux does
	mux     *http.ServeMux
	mounted chan struct{} // closed once mux is complete
}

// NewServer returns a Server with no socket and no routes.
func NewServer() *Server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{started: time.Now(), cancel: cancel, early: http.NewServeMux(), mux: http.NewServeMux(), mounted: make(chan struct{})}
	s.http = &http.Server{
		Handler:           http.HandlerFunc(s.answer),
		ReadHeaderTimeout: 10 * time.Second,
		BaseContext:       func(net.Listener) context.Context { return ctx },
	}
	return s
}

// Listen opens the socket. Until Mount, each request is told that start-up is not over.
func (s *Server) Listen(path string, log *slog.Logger) error {
	listener, err := unixsock.Listen(path)
	if err != nil {
		return err
	}
	s.http.ErrorLog = slog.NewLogLogger(log.Handler(), slog.LevelError)
	s.serving.Go(func() {
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("The admin socket stopped answering", "error", err)
		}
	})
	return nil
}

// Mount starts to serve the routes. It is called once.
func (s *Server) Mount(routes []Route) {
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		writeError(w, http.StatusNotFound, fmt.Errorf("the running postern does not offer %s: it is an agent, an attached server or another version; run this command on a server that does", r.URL.Path))
	})
	for _, route := range routes {
		s.mux.Handle(route.Pattern, route.Handler)
	}
	close(s.mounted)
}

func (s *Server) mountEarly(routes []Route) {
	for _, route := range routes {
		if route.Early {
			s.early.Handle(route.Pattern, route.Handler)
		}
	}
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) {
	if _, pattern := s.early.Handler(r); pattern != "" {
		s.early.ServeHTTP(w, r)
		return
	}
	select {
	case <-s.mounted:
		s.mux.ServeHTTP(w, r)
		return
	case <-time.After(startWait):
	case <-r.Context().Done():
	}
	writeError(w, http.StatusServiceUnavailable, fmt.Errorf("postern has been starting for %s; its log says what it waits for", time.Since(s.started).Round(time.Second)))
}

// Close cancels the running requests and gives them a moment to answer. A
// client that has stopped reading does not hold it up. It may be called twice.
func (s *Server) Close(ctx context.Context) {
	s.cancel()
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		_ = s.http.Close()
	}
	s.serving.Wait()
}
