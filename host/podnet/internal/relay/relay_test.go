package relay

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

func frameOf(kind Kind, peer byte, packets, size int) *Frame {
	f, _ := pack(kind, wgkey.ID{peer}, slices.Repeat([][]byte{make([]byte, size)}, packets)...)
	return f
}

func TestPacketsComeOutOfFramesAsTheyWentIn(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var sent, got [][]byte
		for range random.IntN(130) {
			sent = append(sent, bytes.Repeat([]byte{byte(len(sent))}, 1+random.IntN(MaxPacket)))
		}
		for rest := sent; len(rest) > 0; {
			var f *Frame
			f, rest = pack(Data, wgkey.ID{7}, rest...)
			read, err := readFrame(bytes.NewReader(f.bytes))
			if err != nil || read.Kind() != Data || read.Peer() != (wgkey.ID{7}) {
				t.Fatalf("got %v, %v", read, err)
			}
			got = read.AppendPackets(got)
		}
		if !slices.EqualFunc(got, sent, bytes.Equal) {
			t.Fatalf("%d packets became %d, or changed", len(sent), len(got))
		}
	}
}

func FuzzReadFrame(f *testing.F) {
	f.Add(frameOf(Data, 1, 3, 40).bytes)
	f.Add(frameOf(keepalive, 0, 0, 0).bytes)
	f.Add([]byte("\x01\xff\xff\xff0123456789abcdef"))
	f.Add([]byte("\x01\x00\x00\x030123456789abcdef\x00\x09x"))
	f.Fuzz(func(t *testing.T, input []byte) {
		frame, err := readFrame(bytes.NewReader(input))
		if err != nil {
			return
		}
		if again, rest := pack(frame.Kind(), frame.Peer(), frame.AppendPackets(nil)...); len(rest) > 0 || !bytes.HasPrefix(input, again.bytes) {
			t.Errorf("%x was read as %x", input, again.bytes)
		}
	})
}

func TestAFloodLosesOnlyItsOwnFrames(t *testing.T) {
	var u usage
	q, now := newQueue(&u), time.Now()
	for i := range 1000 {
		q.push(frameOf(Data, 1, 48, 1452), now)
		if i%100 == 0 {
			q.push(frameOf(Data, 2, 1, 100), now)
			q.push(frameOf(Discovery, 1, 1, 100), now)
		}
		if q.bytes > maxQueued {
			t.Fatalf("%d bytes are queued", q.bytes)
		}
	}
	for range 20 {
		if f := q.pop(now); len(f.bytes) > 200 {
			t.Fatal("a small frame was lost, or waits behind the flood")
		}
	}
	if q.close(); u.queued.Load() != 0 || u.dropped.Load() == 0 {
		t.Errorf("%d bytes are still counted, and %d frames were dropped", u.queued.Load(), u.dropped.Load())
	}
}

func TestBusyPeersGetEqualBytesWhateverTheirFrames(t *testing.T) {
	q, now := newQueue(new(usage)), time.Now()
	var bytes [3]int
	next := func(peer byte) { q.push(frameOf(Data, peer, []int{1, 9, 48}[peer], 1452), now) }
	for i := range 9 {
		next(byte(i % 3))
	}
	for range 5000 {
		f := q.pop(now)
		bytes[f.Peer()[0]] += len(f.bytes)
		next(f.Peer()[0])
	}
	if least, most := slices.Min(bytes[:]), slices.Max(bytes[:]); most > least*11/10 {
		t.Errorf("the shares are %v", bytes)
	}
}

func TestStalledNodesAreBoundedTogetherAndShutNobodyOut(t *testing.T) {
	var u usage
	now := time.Now()
	const stalled = 60
	for range stalled {
		for q, i := newQueue(&u), 0; i < 40; i++ {
			q.push(frameOf(Data, 1, 48, 1452), now)
		}
	}
	if got := u.queued.Load(); got > maxQueuedInAll+stalled*maxFrame {
		t.Errorf("%d bytes are queued", got)
	}
	q := newQueue(&u)
	if q.push(frameOf(Data, 2, 48, 1452), now); q.pop(now) == nil {
		t.Error("a node that reads gets nothing")
	}
}

func TestASlowLinkSkipsWhatHasWaitedTooLong(t *testing.T) {
	q, now := newQueue(new(usage)), time.Now()
	q.push(frameOf(Data, 1, 1, 10), now)
	q.push(frameOf(Data, 1, 1, 20), now.Add(maxWait))
	if f := q.pop(now.Add(maxWait + 1)); len(f.AppendPackets(nil)[0]) != 20 {
		t.Error("the old frame was sent")
	}
}

// A rig is a server on loopback. It takes a node's name from the TLS server name.
type rig struct {
	table   *peers.Table
	server  *Server
	address string
}

type rigNode struct{ name, address string }

func (n rigNode) Connected() []tunnel.ServerInfo {
	return []tunnel.ServerInfo{{ID: "server", Address: n.address}}
}

func (n rigNode) TLSConfig() *tls.Config {
	return &tls.Config{ServerName: n.name, InsecureSkipVerify: true}
}

func listed(name string) peers.Peer { return peers.Peer{Name: name, Key: wgkey.Public{name[0]}} }

var discard = slog.New(slog.DiscardHandler)

func runUntilCleanup(t *testing.T, work func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { work(t.Context()) })
	t.Cleanup(running.Wait)
}

func newRig(t *testing.T) *rig {
	r := &rig{table: peers.NewTable()}
	r.table.Replace([]peers.Peer{listed("a"), listed("b"), listed("c")})
	var err error
	if r.server, err = NewServer("server", r.table, prometheus.NewRegistry(), discard); err != nil {
		t.Fatal(err)
	}
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	port := supervisor.New(supervisor.Options{Address: "127.0.0.1:0", Certificate: func() *tls.Certificate { return &lender.TLS.Certificates[0] }},
		[]supervisor.Route{{Pattern: Path, Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			r.server.Serve(w, request, request.TLS.ServerName)
		})}}, discard)
	if err := port.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(port.Close)
	r.address = port.Addr().String()
	runUntilCleanup(t, r.server.Run)
	return r
}

func (r *rig) connect(t *testing.T, name string) (*Client, *Link) {
	c := NewClient(rigNode{name, r.address}, discard)
	runUntilCleanup(t, c.Run)
	for len(c.Links()) == 0 {
		<-c.Changed
	}
	return c, c.Links()[0]
}

func TestTheServerNamesTheSenderAndEndsOnlyTheConnectionThatIsAtFault(t *testing.T) {
	r := newRig(t)
	_, a := r.connect(t, "a")
	b, _ := r.connect(t, "b")
	_, c := r.connect(t, "c")
	_, _ = c.secured.Write([]byte("\x01\x00\x00\x030123456789abcdef\x00\x09x"))
	<-c.done
	a.Send(Data, listed("z").Key.ID(), []byte("for nobody"))
	a.Send(Data, listed("b").Key.ID(), []byte("one"), []byte("two"))
	got := <-b.Frames
	if text := bytes.Join(got.AppendPackets(nil), nil); got.Peer() != listed("a").Key.ID() || string(text) != "onetwo" {
		t.Errorf("got %q from %x", text, got.Peer())
	}

	r.table.Replace([]peers.Peer{listed("b")})
	<-a.done
	if _, err := NewClient(rigNode{name: "a"}, discard).dial(t.Context(), tunnel.ServerInfo{ID: "server", Address: r.address}); err == nil {
		t.Error("a node that has left could connect again")
	}
	if got.Link.Closed() {
		t.Error("the other node's connection was ended")
	}
}

func TestANodeLearnsWhereItsDatagramsComeFrom(t *testing.T) {
	r := newRig(t)
	runUntilCleanup(t, func(ctx context.Context) {
		if err := r.server.Observe(ctx, r.address); !errors.Is(err, net.ErrClosed) {
			t.Error(err)
		}
	})
	c, link := r.connect(t, "a")
	datagram, to := link.Probe()
	socket, err := net.Dial("udp", to.String())
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	for seen, _ := link.SeenAt(); seen.String() != socket.LocalAddr().String() && !t.Failed(); seen, _ = link.SeenAt() {
		_, _ = io.Copy(socket, bytes.NewReader(datagram))
		select {
		case <-c.Changed:
		case <-time.After(20 * time.Millisecond): // the server may not listen yet
		}
	}
}
