package supervisor

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"net/netip"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

// fakeConn is a connection that plays recorded bytes.
type fakeConn struct {
	net.Conn
	from    string
	says    io.Reader
	written bytes.Buffer
	closed  bool
}

func (v *fakeConn) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(v.from), 1))
}
func (v *fakeConn) Read(p []byte) (int, error)  { return v.says.Read(p) }
func (v *fakeConn) Write(p []byte) (int, error) { return v.written.Write(p) }
func (v *fakeConn) Close() error                { v.closed = true; return nil }

func TestAFullPendingSetRefusesNewcomersUntilItsOldestHaveHadTheirChance(t *testing.T) {
	p, start := newPendingSet(4, 2), time.Now()
	add := func(from string, after time.Duration, admitted bool) *fakeConn {
		t.Helper()
		v := &fakeConn{from: from}
		if got := p.add(v, sourceOf(v.RemoteAddr()), start.Add(after)) != nil; got != admitted {
			t.Fatalf("%s after %v: admitted %t", from, after, got)
		}
		return v
	}
	bystander := add("192.0.2.1", 0, true)
	greedy := add("2001:db8::1", 0, true)
	add("2001:db8::2", 0, true)
	add("2001:db8::3", 0, false) // the same /64
	add("192.0.2.2", 0, true)
	add("192.0.2.3", 0, false) // the set is full

	add("2001:db8::3", pendingGrace, true)
	if !greedy.closed || bystander.closed {
		t.Errorf("a source at its limit pushed out: its own %t, another's %t", greedy.closed, bystander.closed)
	}
	if add("192.0.2.3", pendingGrace, true); !bystander.closed {
		t.Error("the oldest kept its place")
	}
	for p.all.Len() > 0 {
		entry := p.all.Front().Value.(*pendingConn)
		entry.release()
		entry.release()
	}
	if len(p.bySource) != 0 {
		t.Errorf("an empty set remembers %v", p.bySource)
	}
}

func TestNobodyIsPushedOutWhileNodesAtThatAddressGetThrough(t *testing.T) {
	p, start := newPendingSet(10, 2), time.Now()
	slow, idle := &fakeConn{}, &fakeConn{}
	p.add(slow, "herd", start)
	p.add(idle, "strangers", start)
	p.add(&fakeConn{}, "strangers", start)
	quick := p.add(&fakeConn{}, "herd", start)
	quick.noteProof(start.Add(pendingGrace))
	quick.release()
	p.add(&fakeConn{}, "herd", start.Add(pendingGrace))
	if p.add(&fakeConn{}, "herd", start.Add(pendingGrace+time.Second)) != nil || slow.closed {
		t.Error("a slow handshake lost its place in a queue that moves")
	}
	if p.add(&fakeConn{}, "strangers", start.Add(pendingGrace+time.Second)) == nil || !idle.closed {
		t.Error("a node at another address kept a stranger in its place")
	}
	if p.add(&fakeConn{}, "herd", start.Add(2*pendingGrace)) == nil || !slow.closed {
		t.Error("the oldest kept its place in a queue that stands still")
	}
}

func TestAConnectionWaitsForRoomWithinLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPendingSet(1, 1)
		await := func() (*pendingConn, time.Duration) {
			began := time.Now()
			return p.await(t.Context(), &fakeConn{}, "a"), time.Since(began)
		}
		first, _ := await()
		time.AfterFunc(time.Second, first.release)
		second, took := await()
		if second == nil || took < time.Second || took >= pendingGrace {
			t.Fatalf("after %v: admitted %t", took, second != nil)
		}
		second.noteProof(time.Now().Add(time.Hour))
		if third, took := await(); third != nil || took != roomWithin {
			t.Errorf("with no room, after %v: admitted %t", took, third != nil)
		}
		p.waiting.Add(maxWaiting)
		if fourth, took := await(); fourth != nil || took != 0 || p.waiting.Load() != maxWaiting {
			t.Errorf("with %d waiting, after %v: admitted %t", p.waiting.Load(), took, fourth != nil)
		}
	})
}

func clientHello(protocols ...string) []byte {
	v := &fakeConn{says: bytes.NewReader(nil)}
	_ = tls.Client(v, &tls.Config{ServerName: "server.invalid", NextProtos: protocols}).Handshake()
	return v.written.Bytes()
}

func TestGreetingIsSortedHoweverItIsCutUp(t *testing.T) {
	for want, hello := range map[clientKind][]byte{clientPostern: clientHello(protocol, "http/1.1"), clientAPI: clientHello("h2", protocol+"x")} {
		ours, read, err := sniff(&fakeConn{says: iotest.OneByteReader(bytes.NewReader(hello))})
		if ours != want || err != nil || !bytes.Equal(read, hello) {
			t.Errorf("kind %d, want %d; read %d of %d bytes; %v", ours, want, len(read), len(hello), err)
		}
	}
}

func FuzzSniff(f *testing.F) {
	f.Add(clientHello(protocol))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, greeting []byte) {
		v := &fakeConn{says: bytes.NewReader(greeting)}
		_, read, _ := sniff(v)
		rest, _ := io.ReadAll(v)
		if !bytes.Equal(append(read, rest...), greeting) || v.written.Len() > 0 || v.closed {
			t.Errorf("sniffing touched the connection: wrote %q, closed %t", &v.written, v.closed)
		}
	})
}
