package supervisor

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
)

// Public is what a shared port offers to curl and to balancers' health checks. The API server
// cannot answer paths of ours, and a path is only seen by the one who ends TLS.
type Public struct {
	// TLS must show the API server's certificate, and ask for the client's.
	TLS *tls.Config
	// Handler must pass on to the API server whatever it does not answer.
	Handler http.Handler
}

type publicServer struct {
	tls   *tls.Config
	http  *http.Server
	conns *handoff
}

func (s *Server) servePublic(public Public) *publicServer {
	p := &publicServer{tls: public.TLS, conns: &handoff{addr: s.Addr(), conns: make(chan net.Conn), closed: s.stopped.Done()}}
	// There is no limit on a request's length, since it may be a watch or an exec.
	p.http = &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			defer context.AfterFunc(s.apiClients(), cancel)()
			public.Handler.ServeHTTP(w, r.WithContext(ctx))
		}),
		ReadHeaderTimeout: greetingTimeout, IdleTimeout: 3 * idleTimeout, ErrorLog: s.http.ErrorLog,
		// From its first request on, it is as much the API server's concern as one that was passed through.
		ConnState: func(c net.Conn, state http.ConnState) {
			if state != http.StateNew {
				under(c).pending.release()
			}
		},
	}
	s.work.Go(func() { _ = p.http.Serve(p.conns) })
	return p
}

func (p *publicServer) offer(c *conn) bool { return p.conns.offer(tls.Server(c, p.tls)) }
