// Package supervisor is the HTTPS port where nodes join and hold their tunnels,
// and the way to dial it. It can share that port with the API server.
package supervisor

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/startup"
)

const (
	// protocol in a ClientHello's ALPN list marks a connection as ours. It is
	// never selected: both ends go on to speak HTTP/1.1.
	protocol = "postern"

	greetingTimeout = 10 * time.Second // for the ClientHello, then for the handshake and each header
	requestTimeout  = 30 * time.Second
	idleTimeout     = 30 * time.Second
	maxHeaderBytes  = 32 << 10
	maxBodyBytes    = 1 << 20
)

// Options says where to listen.
type Options struct {
	Address string
	// APIAddress, unless empty, receives untouched every connection that is not ours.
	APIAddress string
	// Certificate is asked at each handshake, so a renewal needs no restart.
	Certificate func() *tls.Certificate
	// Public, unless nil, serves the clients of a shared port that are not written in Go.
	Public *Public
}

// Route is a handler and its http.ServeMux pattern, whose path mostly starts with /v1-postern/.
// Client certificates are requested but not verified: that is the handler's job.
type Route struct {
	Pattern string
	Handler http.Handler
}

// Out adds a route.
type Out struct {
	fx.Out
	Route Route `group:"supervisor"`
}

// Outs adds several routes.
type Outs struct {
	fx.Out
	Routes []Route `group:"supervisor,flatten"`
}

type params struct {
	fx.In
	Options Options
	Routes  []Route `group:"supervisor"`
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Module listens from start to stop. It needs Options.
var Module = fx.Module("supervisor",
	fx.Provide(func(lc fx.Lifecycle, p params) (*Server, error) {
		s := New(p.Options, p.Routes, p.Log)
		startup.Add(lc, startup.Step{Name: "supervisor port", Needs: startup.HandlersReady, Gives: startup.SupervisorListening}).
			Append(fx.StartStopHook(s.Start, s.Close))
		return s, errors.Join(p.Metrics.Register(s.pending.size), p.Metrics.Register(s.pending.shed))
	}),
	fx.Invoke(func(*Server) {}),
)

// Server is the listening side.
type Server struct {
	options  Options
	log      *slog.Logger
	tls      *tls.Config
	http     *http.Server
	pending  *pendingSet
	known    *pendingSet
	listener net.Listener
	ours     *handoff
	public   *publicServer // nil without Options.Public
	stopped  context.Context
	stop     context.CancelFunc
	work     sync.WaitGroup

	mu          sync.Mutex      // guards the rest
	clients     context.Context // nil until it is asked for
	dropClients context.CancelFunc
}

// New returns a server that does not listen yet.
func New(options Options, routes []Route, log *slog.Logger) *Server {
	mux := http.NewServeMux()
	for _, route := range routes {
		mux.Handle(route.Pattern, route.Handler)
	}
	s := &Server{options: options, log: log, pending: newPendingSet(maxPending, maxPendingPerSource)}
	s.known = s.pending.perNode()
	s.stopped, s.stop = context.WithCancel(context.Background())
	s.tls = &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		NextProtos:                  []string{"http/1.1"},
		ClientAuth:                  tls.RequestClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return options.Certificate(), nil
		},
	}
	s.http = &http.Server{
		Handler:           http.MaxBytesHandler(mux, maxBodyBytes),
		ReadHeaderTimeout: greetingTimeout,
		ReadTimeout:       requestTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ConnState:         s.track,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, under(c))
		},
		// Any stranger can fail a handshake, and must not fill the log by it.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	return s
}

// Start listens and serves in the background.
func (s *Server) Start() error {
	listener, err := (&net.ListenConfig{KeepAlive: keepAliveAfter}).Listen(s.stopped, "tcp", s.options.Address)
	if err != nil {
		return s.explainListen(err)
	}
	s.listener = listener
	s.ours = &handoff{addr: listener.Addr(), conns: make(chan net.Conn), closed: s.stopped.Done()}
	s.work.Go(func() { _ = s.http.Serve(s.ours) })
	if s.options.Public != nil {
		s.public = s.servePublic(*s.options.Public)
	}
	s.work.Go(s.accept)
	return nil
}

func (s *Server) explainListen(err error) error {
	key := "supervisor-port"
	if s.options.APIAddress != "" {
		key = "https-listen-port"
	}
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("%s is already in use: stop the program that listens there, or set %s to a free port", s.options.Address, key)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("cannot listen on %s: set bind-address to an address of this host", s.options.Address)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("not permitted to listen on %s: set %s to 1024 or above", s.options.Address, key)
	}
	return fmt.Errorf("%w: check bind-address and %s", err, key)
}

// Addr is where a started server listens.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Close ends every connection but those that a handler has hijacked.
func (s *Server) Close() {
	s.stop()
	if s.listener != nil {
		_ = s.listener.Close()
	}
	_ = s.http.Close()
	if s.public != nil {
		_ = s.public.http.Close()
	}
	s.work.Wait()
}

func (s *Server) accept() {
	for {
		raw, err := retry.Accept(s.stopped, s.listener, s.log)
		if err != nil {
			return
		}
		s.work.Go(func() {
			if pending := s.pending.await(s.stopped, raw, sourceOf(raw.RemoteAddr())); pending != nil {
				s.sort(&conn{Conn: raw, pending: pending, known: s.known})
			} else {
				_ = raw.Close()
			}
		})
	}
}

// sort gives a new connection to our HTTP server or to the API server.
func (s *Server) sort(c *conn) {
	raw := c.Conn
	defer context.AfterFunc(s.stopped, func() { _ = raw.Close() })()
	client := clientPostern
	var err error
	if s.options.APIAddress != "" {
		_ = raw.SetReadDeadline(time.Now().Add(greetingTimeout))
		client, c.unread, err = sniff(raw)
		_ = raw.SetReadDeadline(time.Time{})
	}
	if client == clientPostern && s.ours.offer(tls.Server(c, s.tls)) || client == clientForeign && s.public != nil && s.public.offer(c) {
		return
	}
	c.pending.release()
	if client != clientPostern && err == nil {
		s.passThrough(raw, c.unread)
	}
	_ = raw.Close()
}

// track lets a connection out of the pending set once it closes, or a handler has authenticated and taken it.
func (s *Server) track(c net.Conn, state http.ConnState) {
	if state == http.StateHijacked || state == http.StateClosed {
		under(c).pending.release()
	}
}

// handoff is a net.Listener of connections that were accepted elsewhere.
type handoff struct {
	addr   net.Addr
	conns  chan net.Conn
	closed <-chan struct{}
}

func (h *handoff) offer(c net.Conn) bool {
	select {
	case h.conns <- c:
		return true
	case <-h.closed:
		return false
	}
}

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case c := <-h.conns:
		return c, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Close() error   { return nil }
func (h *handoff) Addr() net.Addr { return h.addr }
