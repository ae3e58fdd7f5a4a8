package egress

import (
	"context"
	"io"
	"net"
	"sync"
)

// Listen returns the cluster selection's connections to target, a HOST:PORT, for this process to answer.
// Nothing is dialled for them, so they need no route, no policy is asked, and they are not recorded.
func (p *Proxy) Listen(target string) net.Listener {
	ctx, cancel := context.WithCancel(p.ctx)
	l := &localListener{ctx: ctx, cancel: cancel, conns: make(chan net.Conn)}
	p.local.Store(target, l)
	return l
}

type localListener struct {
	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	conns  chan net.Conn
}

func (l *localListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l *localListener) Close() error {
	l.cancel()
	return nil
}

func (*localListener) Addr() net.Addr { return &net.UnixAddr{Net: "unix", Name: "egress"} }

// serve returns once whoever accepted the client has closed it.
func (l *localListener) serve(client net.Conn) {
	if _, err := io.WriteString(client, established); err != nil {
		return
	}
	closed := make(chan struct{})
	select {
	case l.conns <- &localConn{client, sync.OnceFunc(func() { close(closed) })}:
	case <-l.ctx.Done():
	}
	select {
	case <-closed:
	case <-l.ctx.Done():
	}
}

type localConn struct {
	net.Conn

	closed func()
}

func (c *localConn) Close() error {
	c.closed()
	return c.Conn.Close()
}
