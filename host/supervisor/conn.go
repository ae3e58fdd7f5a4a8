package supervisor

import (
	"crypto/tls"
	"errors"
	"net"
)

// conn lies between TLS and the network, on both ends.
type conn struct {
	net.Conn
	unread  []byte       // read from Conn to sort it, and not yet by TLS
	pending *pendingConn // nil on the dialling end
	known   *pendingSet  // where it goes once it is authenticated
}

func (c *conn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	if c.unread = c.unread[n:]; len(c.unread) == 0 {
		c.unread = nil
	}
	return n, nil
}

func under(c net.Conn) *conn { return c.(*tls.Conn).NetConn().(*conn) }

// Underlay replaces what lies under the TLS of a connection that was hijacked
// from a Server or returned by Dial, so that its new owner decides how records
// reach the network. Nothing may be reading or writing it meanwhile.
func Underlay(c net.Conn, wrap func(network net.Conn) net.Conn) error {
	if secured, ok := c.(*tls.Conn); ok {
		if lower, ok := secured.NetConn().(*conn); ok {
			lower.Conn = wrap(lower.Conn)
			return nil
		}
	}
	return errors.New("the connection did not come through the supervisor port")
}
