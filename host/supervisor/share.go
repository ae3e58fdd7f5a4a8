package supervisor

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"github.com/postern-project/postern/host/socket"
)

// ServerName, as a client's TLS server name, leads to the supervisor on a shared port. Its certificate has that name.
const ServerName = "supervisor.postern.invalid"

// maxGreetingBytes holds the largest ClientHello that crypto/tls takes.
const maxGreetingBytes = 80 << 10

var (
	errSniffed   = errors.New("only the ClientHello was wanted")
	relayBuffers = socket.NewPool(64 << 10)
)

// clientKind is what a ClientHello says of its sender.
type clientKind int

const (
	// clientAPI is Go's TLS, which all of Kubernetes' own clients use, or whatever we cannot understand or serve.
	clientAPI clientKind = iota
	clientPostern
	// clientForeign is curl, a balancer's health check, or another language's client.
	clientForeign
)

// extensionSCT is always offered by Go and by browsers, and by hardly anything else.
const extensionSCT = 18

func kindOf(hello *tls.ClientHelloInfo) clientKind {
	switch offered := hello.SupportedProtos; {
	case slices.Contains(offered, protocol), hello.ServerName == ServerName:
		return clientPostern
	case slices.Contains(hello.Extensions, extensionSCT), len(offered) > 0 && !slices.Contains(offered, "http/1.1"):
		return clientAPI
	}
	return clientForeign
}

// sniff reads the start of c. It returns what it read, and an error only if reading failed.
func sniff(c net.Conn) (client clientKind, read []byte, err error) {
	tape := &recorder{Conn: c}
	_ = tls.Server(tape, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			client = kindOf(hello)
			return nil, errSniffed
		},
	}).Handshake()
	return client, tape.read, tape.err
}

// recorder keeps what is read and drops what is written.
type recorder struct {
	net.Conn
	read []byte
	err  error
}

func (r *recorder) Read(p []byte) (n int, err error) {
	if len(r.read) >= maxGreetingBytes {
		return 0, errSniffed
	}
	n, r.err = r.Conn.Read(p)
	r.read = append(r.read, p[:n]...)
	return n, r.err
}

func (*recorder) Write(p []byte) (int, error) { return len(p), nil }

// passThrough joins client to the API server until that closes the connection.
func (s *Server) passThrough(client net.Conn, greeting []byte) {
	dialer := net.Dialer{Timeout: greetingTimeout}
	api, err := dialer.DialContext(s.stopped, "tcp", s.options.APIAddress)
	if err != nil {
		s.log.Debug("The API server takes no connections", "client", client.RemoteAddr(), "error", err)
		return
	}
	defer api.Close()
	defer context.AfterFunc(s.apiClients(), func() { _, _ = client.Close(), api.Close() })()
	if _, err := api.Write(greeting); err != nil {
		return
	}
	front, back := socket.New(client), socket.New(api)
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		relay(front, back)
		// A client that never hangs up must not hold the socket for ever.
		_ = client.SetReadDeadline(time.Now().Add(greetingTimeout))
	}()
	relay(back, front)
	select {
	case <-answered:
	case <-s.stopped.Done():
		_ = api.Close()
		<-answered
	}
}

// relay copies until src ends. It is not io.Copy, which would hold a buffer or a
// kernel pipe for each direction of every idle watch.
func relay(dst, src socket.Socket) {
	for {
		buf, err := src.Borrow(relayBuffers)
		if errors.Is(err, io.EOF) {
			_ = dst.CloseWrite()
			return
		}
		if err != nil {
			_ = dst.Close()
			return
		}
		_, err = dst.Write(buf.Bytes)
		buf.Release()
		if err != nil {
			return
		}
	}
}

// apiClients returns a context that ends at the next DropAPIClients.
func (s *Server) apiClients() context.Context {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients == nil {
		s.clients, s.dropClients = context.WithCancel(context.Background())
	}
	return s.clients
}

// DropAPIClients closes every connection to the API server on a shared port. Each client's
// rights are then checked anew, which never happens to a watch that stays open.
func (s *Server) DropAPIClients() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients != nil {
		s.dropClients()
		s.clients = nil
	}
}
