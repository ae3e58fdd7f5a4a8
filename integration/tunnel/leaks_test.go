//go:build linux

package tunnel_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// holdings is what the postern on a host holds after a garbage collection.
type holdings struct{ goroutines, descriptors, objects, heapMiB float64 }

func held(t *testing.T, h *lab.Host) holdings {
	t.Helper()
	for range 2 { // the second empties the pools
		_, err := h.Get("http://" + metricsAddress + "/debug/pprof/heap?gc=1")
		must(t, err)
	}
	return holdings{
		metric(t, h, "go_goroutines"), metric(t, h, "process_open_fds"),
		metric(t, h, "go_memstats_heap_objects"), metric(t, h, "go_memstats_heap_alloc_bytes") / (1 << 20),
	}
}

// fill writes until nothing more is taken.
func fill(conn net.Conn) error {
	// This is well above what the tunnel and the kernel's buffers on the way may hold.
	const most = 128 << 20
	block := make([]byte, traffic.BlockSize)
	for range most / len(block) {
		_ = conn.SetWriteDeadline(time.Now().Add(500 * time.Millisecond))
		if _, err := conn.Write(block); errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return fmt.Errorf("a stream that nobody reads took %d MiB", most>>20)
}

// deafPort is the route to a port whose connections nobody reads or closes.
func (e *edge) deafPort(t *testing.T) traffic.Route {
	route := e.port(targetPort + 2)
	e.Listen(t, route.Target)
	return route
}

// connect returns once the far end is dialled, and has sent nothing.
func connect(t *testing.T, route traffic.Route) net.Conn {
	t.Helper()
	conn, err := route.Ask()
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, traffic.Answer(conn))
	return conn
}

func (c *cluster) stalledStreams(t *testing.T) {
	// The first three are the limits in docs/tunnel.md. What a lane keeps depends on the speed that it had reached.
	const (
		keptMiB, unreadMiB, buffersMiB = 16, 1, 1

		stalled      = 8  // in each direction
		otherWorkMiB = 32 // of etcd and the policy's instances
	)
	e := c.addEdge(t, "stalled")
	hosts, deaf := []*lab.Host{c.server.Host, e.Host}, e.deafPort(t)
	var downloads, uploads []net.Conn
	for range stalled {
		downloads, uploads = append(downloads, connect(t, e.Route)), append(uploads, connect(t, deaf))
	}
	before := []holdings{held(t, hosts[0]), held(t, hosts[1])}

	var filling errgroup.Group
	for i := range stalled {
		_, err := downloads[i].Write([]byte{byte(traffic.Source)})
		must(t, err)
		filling.Go(func() error { return fill(uploads[i]) })
	}
	must(t, filling.Wait())

	// Meanwhile each stalled download that nothing held back would take about as much.
	other := open(t, e.Route, traffic.Source)
	_, err := io.CopyN(io.Discard, other, 192<<20)
	must(t, errors.Join(err, e.Try(), other.Close()))
	onServer, onAgent := held(t, hosts[0]).heapMiB-before[0].heapMiB, held(t, hosts[1]).heapMiB-before[1].heapMiB
	kept := metric(t, hosts[0], "postern_tunnel_unacknowledged_bytes") / (1 << 20)
	t.Logf("the server's heap has grown by %.0f MiB, of which %.0f are kept for resuming, and the agent's by %.0f", onServer, kept, onAgent)
	const mostKept, mostElse = stalled * keptMiB, stalled*(unreadMiB+2*buffersMiB) + otherWorkMiB
	if kept > mostKept || onServer-kept > mostElse || onAgent > mostKept+mostElse {
		t.Errorf("each end may keep %d MiB for resuming, and hold %d more", mostKept, mostElse)
	}
	for _, download := range downloads {
		_, err := io.CopyN(io.Discard, download, 8<<20)
		must(t, err)
	}
}

func (c *cluster) manyStreams(t *testing.T) {
	e := c.addEdge(t, "churned")
	hole, _ := e.blackHole(t)
	deaf := e.deafPort(t)
	// abandon opens a stream, does work on it, and hangs up.
	abandon := func(route traffic.Route, op traffic.Op, work func(net.Conn) error) error {
		conn, err := route.Open(op)
		if err != nil {
			return err
		}
		defer conn.Close()
		return work(conn)
	}
	read := func(n int64) func(net.Conn) error {
		return func(conn net.Conn) error { _, err := io.CopyN(io.Discard, conn, n); return err }
	}
	cancel := func(route traffic.Route) error {
		conn, err := route.Ask()
		if err != nil {
			return err
		}
		return conn.Close()
	}
	kinds := []struct {
		count int
		run   func() error
	}{
		{4000, e.Try},
		{2000, func() error { return refused(e.port(1).Try(), 502, "refused") }},
		{2000, func() error { return cancel(e.Route) }},
		{500, func() error { return cancel(hole) }},
		{1000, func() error { return abandon(e.Route, traffic.Source, read(1)) }},
		{280, func() error { return abandon(e.Route, traffic.Source, read(300<<10)) }}, // while it moves
		{100, func() error { return abandon(e.Route, traffic.Source, read(4<<20)) }},
		{100, func() error { return abandon(deaf, traffic.Sink, read(0)) }},
		{20, func() error { return abandon(deaf, traffic.Sink, fill) }},
	}

	// Dials at once make the policy fill its bounded pool of instances, which then stay.
	var all errgroup.Group
	all.SetLimit(32)
	for range 2000 {
		all.Go(e.Try)
	}
	must(t, all.Wait())
	c.awaitNoStreams(t)

	hosts := []*lab.Host{c.server.Host, e.Host}
	before := []holdings{held(t, hosts[0]), held(t, hosts[1])}
	const rounds = 20
	for range rounds {
		for _, kind := range kinds {
			for range kind.count / rounds {
				all.Go(kind.run)
			}
		}
	}
	must(t, all.Wait())
	c.awaitNoStreams(t)

	// The rarest kind of stream would leak more goroutines or descriptors than the slack. Memory is judged
	// mainly by objects, since each policy instance grows by a few MiB until its own collector first runs.
	for i, h := range hosts {
		lab.Eventually(t, h.Name+" to return to its baseline", func() error {
			now := held(t, h)
			if now.goroutines > before[i].goroutines+15 || now.descriptors > before[i].descriptors+10 ||
				now.objects > before[i].objects+5000 || now.heapMiB > before[i].heapMiB+48 {
				return fmt.Errorf("it holds %+v, and held %+v", now, before[i])
			}
			t.Logf("%s holds %+v, and held %+v", h.Name, now, before[i])
			return nil
		})
	}
}

// awaitNoStreams waits until the server has neither streams nor lanes.
func (c *cluster) awaitNoStreams(t *testing.T) {
	t.Helper()
	lab.Eventually(t, "every stream to end", func() error {
		if streams, lanes := metric(t, c.server.Host, "postern_tunnel_streams"), metric(t, c.server.Host, "postern_tunnel_lanes"); streams+lanes > 0 {
			return fmt.Errorf("%v streams and %v lanes are left", streams, lanes)
		}
		return nil
	})
}
