package tunnel

import (
	"net"
	"time"
)

// A client is fast if it takes fastBytes within fastWithin.
const fastBytes, fastWithin = 4 << 20, 25 * time.Millisecond

// clientPace enlarges the buffer of a fast client's socket. The usual one is smaller than a batch, so each
// write waits for the client. For a slower one, a large buffer is refilled in bursts that delay other streams.
type clientPace struct {
	client *net.UnixConn // nil if there is nothing to enlarge
	since  time.Time
	bytes  int
}

func (p *clientPace) took(n int) {
	if p.bytes += n; p.client == nil || p.bytes < fastBytes {
		return
	}
	if time.Since(p.since) <= fastWithin {
		_ = p.client.SetWriteBuffer(2 * laneBatch)
		p.client = nil
	}
	p.since, p.bytes = time.Now(), 0
}
