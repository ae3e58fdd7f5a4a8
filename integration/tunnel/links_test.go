//go:build linux

package tunnel_test

import (
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// modestLink keeps a download from taking the processors.
func modestLink(t *testing.T) func(*lab.Host) {
	return func(h *lab.Host) {
		h.Shape(t, lab.Link{RoundTrip: 20 * time.Millisecond, Uplink: 8_000_000, Queue: 256_000})
	}
}

func awaitMore(t *testing.T, d *traffic.Download, more int64) {
	t.Helper()
	before, _ := d.Received()
	lab.Eventually(t, "the download to go on", func() error {
		received, err := d.Received()
		if must(t, err); received < before+more {
			return fmt.Errorf("it has got %d of %d bytes further", received-before, more)
		}
		return nil
	})
}

// openBoth starts a quiet stream and a download. check fails the test unless both are whole and go on.
func (e *edge) openBoth(t *testing.T) (check func()) {
	t.Helper()
	quiet := open(t, e.Route, traffic.Echo)
	download, err := e.Download()
	must(t, err)
	t.Cleanup(func() { download.Close() })
	awaitMore(t, download, 2<<20)
	return func() {
		t.Helper()
		must(t, traffic.Ping(quiet, []byte("still here")))
		awaitMore(t, download, 300<<10)
	}
}

func (c *cluster) newNATAddress(t *testing.T) {
	e := c.addEdge(t, "renumbered", modestLink(t), func(h *lab.Host) { h.TranslateTo(t, "192.0.2.200") })
	checkStreams := e.openBoth(t)
	e.TranslateTo(t, "192.0.2.201")
	c.server.WaitLog(t, "Tunnel agent connected", "renumbered", "192.0.2.201", "resumed-streams=2")
	checkStreams()
}

func (c *cluster) resumeTimeout(t *testing.T) {
	e := c.addEdge(t, "overdue", func(h *lab.Host) { h.Env = append(h.Env, "POSTERN_TUNNEL_RESUME_TIMEOUT=1s") })
	quiet := open(t, e.Route, traffic.Echo)
	began := time.Now()
	e.Partition(t, c.server.Host)
	_, err := io.Copy(io.Discard, quiet)
	must(t, err)
	within(t, time.Minute, began, "the stream was cut")
	c.server.WaitLog(t, "did not resume", "overdue", "tunnel-resume-timeout")
}

func (c *cluster) slowLink(t *testing.T) {
	e := c.addEdge(t, "slowed", modestLink(t), func(h *lab.Host) { h.UseCongestionControl(t, "cubic", c.server.Host) })
	checkStreams := e.openBoth(t)
	// A full queue now holds 16 s, which is longer than a heartbeat or a dial may take.
	e.Shape(t, lab.Link{RoundTrip: 20 * time.Millisecond, Uplink: 256_000, Queue: 512_000})
	for range 2 {
		checkStreams()
		must(t, e.Try())
	}
	if lost := c.server.Log().Lines("Tunnel agent disconnected", "slowed"); len(lost) > 0 {
		t.Errorf("the session did not last: %s", lost)
	}
}

// serverStop ends the server that the other tests share.
func (c *cluster) serverStop(t *testing.T) {
	conn := open(t, c.addEdge(t, "last").Route, traffic.Echo)
	began := time.Now()
	c.server.Signal(t, syscall.SIGTERM)
	for pace := time.Tick(20 * time.Millisecond); traffic.Ping(conn, []byte("ping")) == nil; <-pace {
	}
	if lasted := time.Since(began); lasted < 5*time.Second {
		t.Errorf("the stream was cut after %v", lasted)
	}
	if code := c.server.Wait(t); code != 0 {
		t.Errorf("the server exited with %d", code)
	}
}
