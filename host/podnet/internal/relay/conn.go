package relay

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"sync"
	"time"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/supervisor"
)

const (
	// Path is the relay's route on the supervisor port.
	Path     = "/v1-postern/relay"
	protocol = "postern-relay/1"
	// serverHeader names the server that a node wants, since a balancer may lead to any.
	serverHeader = "Postern-Server"

	keepaliveEvery = 8 * time.Second
	silenceLimit   = 20 * time.Second
	// writeSize is how much is gathered for one system call.
	writeSize = 64 << 10
)

// A ticket is known to both ends of one connection. Sent over UDP, it asks the server where the datagram came from.
type ticket [16]byte

func ticketOf(state *tls.ConnectionState) (ticket, error) {
	secret, err := state.ExportKeyingMaterial("EXPORTER-postern-relay", nil, len(ticket{}))
	if err != nil {
		return ticket{}, err
	}
	return ticket(secret), nil
}

// A conn is either end of a relay connection.
type conn struct {
	secured net.Conn
	network *gatherer
	reader  io.Reader
	queue   *queue
	done    chan struct{}
	close   func()
}

func newConn(secured net.Conn, reader io.Reader, u *usage) (*conn, error) {
	c := &conn{secured: secured, reader: reader, network: &gatherer{}, queue: newQueue(u), done: make(chan struct{})}
	c.close = sync.OnceFunc(func() {
		// Closing TLS itself could wait for a peer that reads nothing.
		_ = c.network.Close()
		c.queue.close()
		close(c.done)
	})
	return c, supervisor.Underlay(secured, func(network net.Conn) net.Conn {
		limitUnsent(network)
		c.network.Conn = network
		return c.network
	})
}

func (c *conn) send(kind Kind, peer wgkey.ID, packets ...[]byte) {
	for first := true; first || len(packets) > 0; first = false {
		var f *Frame
		f, packets = pack(kind, peer, packets...)
		c.queue.push(f, time.Now())
	}
}

// run hands each frame to receive until the connection ends, and returns why it has.
func (c *conn) run(receive func(*Frame)) error {
	var writing sync.WaitGroup
	defer writing.Wait()
	defer c.close()
	writing.Go(c.write)
	for {
		_ = c.secured.SetReadDeadline(time.Now().Add(silenceLimit)) // fails only once closed
		f, err := readFrame(c.reader)
		if err != nil {
			return err
		}
		receive(f)
	}
}

func (c *conn) write() {
	defer c.close()
	alive := time.NewTicker(keepaliveEvery)
	defer alive.Stop()
	for {
		select {
		case <-c.done:
			return
		case <-alive.C:
			c.send(keepalive, wgkey.ID{})
		case <-c.queue.ready:
			if c.drain() != nil {
				return
			}
		}
	}
}

func (c *conn) drain() error {
	c.network.hold()
	for f := c.queue.pop(time.Now()); f != nil; f = c.queue.pop(time.Now()) {
		_, err := c.secured.Write(f.bytes)
		if f.Release(); err != nil {
			return err
		}
	}
	return c.network.flush()
}

var writers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, writeSize+writeSize/4) }}

// A gatherer joins TLS records, which crypto/tls writes one by one. It has a buffer only while there is something to send.
type gatherer struct {
	net.Conn
	mu     sync.Mutex    // TLS also writes when it reads
	buffer *bufio.Writer // nil unless held
}

func (g *gatherer) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	_ = g.SetWriteDeadline(time.Now().Add(silenceLimit)) // fails only once closed
	if g.buffer == nil {
		return g.Conn.Write(p)
	}
	return g.buffer.Write(p)
}

func (g *gatherer) hold() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.buffer = writers.Get().(*bufio.Writer)
	g.buffer.Reset(g.Conn)
}

func (g *gatherer) flush() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.buffer.Flush()
	g.buffer.Reset(nil)
	writers.Put(g.buffer)
	g.buffer = nil
	return err
}
