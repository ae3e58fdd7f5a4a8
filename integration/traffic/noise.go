package traffic

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
)

func noise() io.Reader { return rand.NewChaCha8([32]byte{}) }

// Download reads a Noise connection in the background, and checks every byte.
type Download struct {
	net.Conn
	received atomic.Int64
	failure  atomic.Pointer[error]
}

// Download starts one, which runs until it is closed.
func (r Route) Download() (*Download, error) {
	c, err := r.Open(Noise)
	if err != nil {
		return nil, err
	}
	d := &Download{Conn: c}
	go func() {
		expected, got, want := noise(), make([]byte, 32<<10), make([]byte, 32<<10)
		for {
			n, err := c.Read(got)
			if _, _ = expected.Read(want[:n]); !bytes.Equal(got[:n], want[:n]) {
				err = fmt.Errorf("the download differs after byte %d", d.received.Load())
			}
			if err != nil {
				d.failure.Store(&err)
				return
			}
			d.received.Add(int64(n))
		}
	}()
	return d, nil
}

// Received returns the count of right bytes so far, and why there will be no more.
func (d *Download) Received() (int64, error) {
	if failure := d.failure.Load(); failure != nil {
		return d.received.Load(), *failure
	}
	return d.received.Load(), nil
}
