package supervisor

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"net/netip"
	"testing"
	"testing/iotest"
	"time"
)

// visitor is a connection that plays recorded bytes.
type visitor struct {
	net.Conn
	from    string
	says    io.Reader
	written bytes.Buffer
	closed  bool
}

func (v *visitor) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(v.from), 1))
}
func (v *visitor) Read(p []byte) (int, error)  { return v.says.Read(p) }
func (v *visitor) Write(p []byte) (int, error) { return v.written.Write(p) }
func (v *visitor) Close() error                { v.closed = true; return nil }

func TestFullLobbyRefusesNewcomersUntilItsOldestHaveHadTheirChance(t *testing.T) {
	l, start := newLobby(4, 2), time.Now()
	enter := func(from string, after time.Duration, admitted bool) *visitor {
		t.Helper()
		v := &visitor{from: from}
		if got := l.enter(v, start.Add(after)) != nil; got != admitted {
			t.Fatalf("%s after %v: admitted %t", from, after, got)
		}
		return v
	}
	bystander := enter("192.0.2.1", 0, true)
	greedy := enter("2001:db8::1", 0, true)
	enter("2001:db8::2", 0, true)
	enter("2001:db8::3", 0, false) // the same /64
	enter("192.0.2.2", 0, true)
	enter("192.0.2.3", 0, false) // the lobby is full

	enter("2001:db8::3", guestGrace, true)
	if !greedy.closed || bystander.closed {
		t.Errorf("a source at its limit pushed out: its own %t, another's %t", greedy.closed, bystander.closed)
	}
	if enter("192.0.2.3", guestGrace, true); !bystander.closed {
		t.Error("the oldest guest kept its place")
	}
	for l.all.Len() > 0 {
		g := l.all.Front().Value.(*guest)
		l.leave(g)
		l.leave(g)
	}
	if len(l.bySource) != 0 {
		t.Errorf("an empty lobby remembers %v", l.bySource)
	}
}

func clientHello(protocols ...string) []byte {
	v := &visitor{says: bytes.NewReader(nil)}
	_ = tls.Client(v, &tls.Config{ServerName: "server.invalid", NextProtos: protocols}).Handshake()
	return v.written.Bytes()
}

func TestGreetingIsSortedHoweverItIsCutUp(t *testing.T) {
	for want, hello := range map[bool][]byte{true: clientHello(protocol, "http/1.1"), false: clientHello("h2", protocol+"x")} {
		ours, read, err := sniff(&visitor{says: iotest.OneByteReader(bytes.NewReader(hello))})
		if ours != want || err != nil || !bytes.Equal(read, hello) {
			t.Errorf("ours %t, want %t; read %d of %d bytes; %v", ours, want, len(read), len(hello), err)
		}
	}
}

func FuzzSniff(f *testing.F) {
	f.Add(clientHello(protocol))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, greeting []byte) {
		v := &visitor{says: bytes.NewReader(greeting)}
		_, read, _ := sniff(v)
		rest, _ := io.ReadAll(v)
		if !bytes.Equal(append(read, rest...), greeting) || v.written.Len() > 0 || v.closed {
			t.Errorf("sniffing touched the connection: wrote %q, closed %t", &v.written, v.closed)
		}
	})
}
