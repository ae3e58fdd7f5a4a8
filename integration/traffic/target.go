// Package traffic is both ends of a test connection: a client that speaks HTTP
// CONNECT as the API server does, and a target that does what the client asks.
package traffic

import (
	"fmt"
	"io"
	"net"
)

// Op is the first byte that a client sends, and picks what the target does.
type Op byte

// The target closes the connection when it has done one of these.
const (
	Echo   Op = 'e' // send back everything, this byte included
	Source Op = 's' // send without end
	Noise  Op = 'n' // likewise, bytes that a Download can check
	Sink   Op = 'k' // read to the end, then answer with the count in decimal
)

// BlockSize is how much the bulk ends write or read at a time.
const BlockSize = 256 << 10

var block = make([]byte, BlockSize)

// Serve is the target, until the listener is closed.
func Serve(listener net.Listener) {
	for {
		c, err := listener.Accept()
		if err != nil {
			return
		}
		go answer(c)
	}
}

func answer(c net.Conn) {
	defer c.Close()
	buf := make([]byte, 512)
	if _, err := c.Read(buf[:1]); err != nil {
		return
	}
	switch Op(buf[0]) {
	case Echo:
		for n := 1; n > 0; n, _ = c.Read(buf) {
			if _, err := c.Write(buf[:n]); err != nil {
				return
			}
			if n == len(buf) && n < BlockSize {
				buf = make([]byte, 2*n)
			}
		}
	case Source:
		Flood(c)
	case Noise:
		_, _ = io.Copy(c, noise())
	case Sink:
		_, _ = fmt.Fprint(c, Drain(c))
	}
}

// Flood writes until that fails, and returns how much it wrote.
func Flood(w io.Writer) (total int64) {
	for {
		n, err := w.Write(block)
		if total += int64(n); err != nil {
			return total
		}
	}
}

// Drain reads until that fails, and returns how much it read.
func Drain(r io.Reader) (total int64) {
	buf := make([]byte, BlockSize)
	for {
		n, err := r.Read(buf)
		if total += int64(n); err != nil {
			return total
		}
	}
}
