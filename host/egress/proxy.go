package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/stack"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/sdk"
)

const (
	// headWait is for the request to arrive, and replyWait for the client to take the answer.
	headWait  = 5 * time.Second
	replyWait = 2 * time.Second
)

// Proxy answers HTTP CONNECT with connections from a Router.
type Proxy struct {
	router *Router
	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	local  sync.Map // target to *localListener

	mu      sync.Mutex // orders additions to running before Close's wait
	running sync.WaitGroup
}

// NewProxy returns a Proxy that listens nowhere yet.
func NewProxy(router *Router) *Proxy {
	ctx, cancel := context.WithCancel(context.Background())
	return &Proxy{router: router, ctx: ctx, cancel: cancel}
}

// Serve answers on l in the background, until l or the Proxy is closed. Whoever
// can connect to l is served, so l must admit only the API server. A TLS listener's
// handshake counts toward the time that a request may take.
func (p *Proxy) Serve(l net.Listener) { p.ServeCaller(l, sdk.CallerCluster) }

// ServeCaller is Serve for the listener of one of the API server's selections.
func (p *Proxy) ServeCaller(l net.Listener, caller sdk.Caller) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		_ = l.Close()
		return
	}
	p.running.Go(func() {
		defer l.Close()
		defer context.AfterFunc(p.ctx, func() { _ = l.Close() })()
		p.accept(l, caller)
	})
}

func (p *Proxy) accept(l net.Listener, caller sdk.Caller) {
	for {
		client, err := retry.Accept(p.ctx, l, p.router.log)
		if err != nil {
			return
		}
		p.running.Go(func() { p.handle(client, caller) })
	}
}

// Close ends every listener and connection, and returns once they have ended.
func (p *Proxy) Close() {
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	p.running.Wait()
}

func (p *Proxy) handle(client net.Conn, caller sdk.Caller) {
	stack.Grow()
	defer client.Close()
	defer context.AfterFunc(p.ctx, func() { _ = client.Close() })()
	_ = client.SetDeadline(time.Now().Add(headWait))
	if secure, ok := client.(*tls.Conn); ok {
		if err := secure.HandshakeContext(p.ctx); err != nil {
			if !errors.Is(err, io.EOF) && p.router.failureLog.Allow() {
				p.router.log.Warn("The egress proxy refused a TLS client", "client", client.RemoteAddr(), "error", err)
			}
			return
		}
	}
	sock := socket.New(client)
	request, err := readHead(sock)
	name := clientName(client)
	if err != nil {
		if f, ok := errors.AsType[*Failure](err); ok {
			p.router.failed(p.ctx, p.router.tracker.begin(caller, name, request.target), f)
			refuse(client, f)
		}
		return
	}
	_ = client.SetDeadline(time.Time{})
	if l, ok := p.local.Load(request.target); ok && caller == sdk.CallerCluster {
		l.(*localListener).serve(client)
		return
	}
	if p.router.debugging(p.ctx) {
		p.router.log.Debug("Tunnel server handing " + request.proto + " CONNECT request for //" + plaintext.Line(request.target, maxRecorded) + " from " + name)
	}
	conn, f := p.router.dial(p.ctx, caller, name, request.target)
	if f != nil {
		refuse(client, f)
		return
	}
	defer conn.Close()
	defer context.AfterFunc(p.ctx, func() { _ = conn.Close() })()
	if _, err := io.WriteString(sock, established); err != nil {
		return
	}
	if len(request.early) == 0 {
		awaitRead(client, replyWait)
	} else if _, err := conn.Write(request.early); err != nil {
		return
	}
	conn.Splice(client)
}

// refuse reads on after it has answered, since closing a socket with unread
// bytes resets it, and the client might then never see why.
func refuse(client net.Conn, f *Failure) {
	_ = client.SetDeadline(time.Now().Add(replyWait))
	if _, err := client.Write(refusal(f)); err == nil && socket.New(client).CloseWrite() == nil {
		_, _ = io.CopyN(io.Discard, client, 1<<20)
	}
}

// clientName falls back on the socket, as a Unix client has no address of its own.
func clientName(client net.Conn) string {
	if _, ok := client.(*net.UnixConn); ok {
		return "unix:" + client.LocalAddr().String()
	}
	return client.RemoteAddr().String()
}
