//go:build linux

package egress

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unicode"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
	"github.com/postern-project/postern/host/unixsock"
	"github.com/postern-project/postern/sdk"
)

// A served world has a real socket, and really dials, on loopback only.
type served struct {
	*world

	proxy  *Proxy
	socket string
}

func serve(t *testing.T, w *world) served {
	t.Helper()
	s := served{w, NewProxy(w.Router), filepath.Join(t.TempDir(), "egress.sock")}
	listener, err := unixsock.Listen(s.socket)
	if err != nil {
		t.Fatal(err)
	}
	s.proxy.Serve(listener)
	t.Cleanup(s.proxy.Close)
	return s
}

// bothWays runs test with direct dials, and again through a real tunnel.
func bothWays(t *testing.T, test func(*testing.T, served)) {
	t.Helper()
	t.Run("direct", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		w.network = HostNetwork{}
		test(t, serve(t, w))
	})
	t.Run("tunnel", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		server := tunnel.NewServer("one", tunneltest.Authenticate, w.log)
		address, _ := tunneltest.Serve(t, server, "127.0.0.1:0")
		agent := tunnel.NewClient(tunneltest.Options("edge", address))
		tunneltest.Run(t, agent)
		w.tunnels, w.policy = ServerTunnels{server}, always(sdk.Tunnel("edge", ""))
		eventually(t, "the agent connects", func() bool { return w.connected("edge") })
		test(t, serve(t, w))
	})
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happens that %s", what)
		}
	}
}

func backend(t *testing.T, handle func(*net.TCPConn)) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return listener.Addr().String()
}

func (s served) send(request string) *net.UnixConn {
	s.t.Helper()
	conn, err := unixsock.Dial(s.t.Context(), s.socket)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.WriteString(conn, request); err != nil {
		s.t.Fatal(err)
	}
	return conn.(*net.UnixConn)
}

func connectTo(target string) string {
	return "CONNECT " + target + " HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
}

// accept reads the answer as kube-apiserver does.
func accept(t *testing.T, conn net.Conn) {
	t.Helper()
	reader := bufio.NewReader(conn)
	response, err := http.ReadResponse(reader, &http.Request{Method: http.MethodHead})
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || reader.Buffered() > 0 {
		t.Fatalf("got %q with %d further bytes", response.Status, reader.Buffered())
	}
}

func TestBytesArriveWholeAfterAHalfCloseAndAreCounted(t *testing.T) {
	bothWays(t, func(t *testing.T, s served) {
		target := backend(t, func(c *net.TCPConn) {
			all, _ := io.ReadAll(c)
			_, _ = c.Write(append(all, '!'))
		})
		sent := make([]byte, 3<<20)
		_, _ = rand.Read(sent)
		conn := s.send(connectTo(target) + string(sent[:10]))
		_, err := conn.Write(sent[10:])
		if err := errors.Join(err, conn.CloseWrite()); err != nil {
			t.Fatal(err)
		}
		got, err := io.ReadAll(conn)
		if err != nil || !bytes.Equal(got, []byte(established+string(sent)+"!")) {
			t.Fatalf("got %d bytes and %v", len(got), err)
		}
		eventually(t, "the connection is closed", func() bool { return len(s.tracker.Connections().Open) == 0 })
		equal(t, "up", s.metric("postern_egress_bytes_total", "up"), 3<<20)
		equal(t, "down", s.metric("postern_egress_bytes_total", "down"), 3<<20+1)
		if want := "Tunnel server handing HTTP/1.1 CONNECT request for //" + target + " from unix:"; !strings.Contains(s.logged.String(), want) {
			t.Errorf("the log lacks %q", want)
		}
	})
}

func TestGreetingNeverSharesAReadWithTheAnswer(t *testing.T) {
	bothWays(t, func(t *testing.T, s served) {
		greeted := make(chan struct{})
		target := backend(t, func(c *net.TCPConn) {
			_, _ = io.WriteString(c, "SSH-2.0\n")
			greeted <- struct{}{}
		})
		for i := range 20 {
			conn := s.send(connectTo(target))
			<-greeted
			eventually(t, "the dial is done", func() bool { return s.metric("postern_egress_connections_total", "ok") > float64(i) })
			accept(t, conn)
			got, _ := io.ReadAll(conn)
			equal(t, "greeting", string(got), "SSH-2.0\n")
		}
	})
}

func TestClientThatLeavesFreesADestinationThatNeverCloses(t *testing.T) {
	bothWays(t, func(t *testing.T, s served) {
		conn := s.send(connectTo(backend(t, func(*net.TCPConn) { <-t.Context().Done() })))
		accept(t, conn)
		equal(t, "open", len(s.tracker.Connections().Open), 1)
		_ = conn.Close()
		eventually(t, "the connection is closed", func() bool { return len(s.tracker.Connections().Open) == 0 })
	})
}

func TestClientThatLeavesFreesADestinationThatNeverReads(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.network = HostNetwork{}
	s := serve(t, w)
	conn := s.send(connectTo(backend(t, func(*net.TCPConn) { <-t.Context().Done() })))
	accept(t, conn)
	for err := error(nil); err == nil; {
		_ = conn.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		_, err = conn.Write(make([]byte, 1<<20))
	}
	_ = conn.Close()
	eventually(t, "the connection is closed", func() bool { return len(s.tracker.Connections().Open) == 0 })
}

func TestCloseEndsOpenAndWaitingConnections(t *testing.T) {
	bothWays(t, func(t *testing.T, s served) {
		silent := s.send("")
		open := s.send(connectTo(backend(t, func(*net.TCPConn) { <-t.Context().Done() })))
		accept(t, open)
		s.proxy.Close()
		equal(t, "open", len(s.tracker.Connections().Open), 0)
		for _, conn := range []net.Conn{silent, open} {
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
				t.Errorf("read after Close: %v", err)
			}
		}
		if _, err := unixsock.Dial(context.Background(), s.socket); err == nil {
			t.Error("the socket still answers")
		}
	})
}

func TestMalformedRequestGetsItsCauseAndCure(t *testing.T) {
	s := serve(t, newWorld(t))
	for request, want := range map[string]string{
		"GET / HTTP/1.1\r\n\r\n":                     "is not a CONNECT request; send CONNECT",
		"CONNECT  a:1 HTTP/1.1\r\n\r\n":              "is not a CONNECT request",
		"\x16\x03\x01\x1b[2J\n":                      "is not a CONNECT request",
		"CONNECT a:1 HTTP/1.1\r\n":                   "ends before its blank line",
		strings.Repeat("x", 4*maxHead):               "longer than 8192 bytes",
		connectTo("10.42.1.5"):                       "not a host and a port; write HOST:PORT",
		connectTo("fd00::3:443"):                     "not a host and a port",
		connectTo("10.42.1.5:0"):                     "no port from 1 to 65535",
		connectTo("10.42.1.5:65536"):                 "no port from 1 to 65535",
		connectTo("10.42.1.5:https"):                 "no port from 1 to 65535",
		connectTo("[fe80::1%eth0]:1"):                "has a zone",
		connectTo(":443"):                            "neither an IP address nor a host name",
		connectTo("user@host:443"):                   "neither an IP address nor a host name",
		connectTo(strings.Repeat("a.", 130) + "a:1"): "neither an IP address nor a host name",
	} {
		conn := s.send(request)
		_ = conn.CloseWrite()
		answer, err := io.ReadAll(conn)
		line, _, _ := strings.Cut(string(answer), "\r\n")
		if err != nil || !strings.HasPrefix(line, "HTTP/1.1 400 Bad Request: ") || !strings.Contains(line, want) {
			t.Errorf("%.40q: got %q and %v, want 400 with %q", request, line, err, want)
		}
	}
	dialled(t, s.world)
}

func TestOutsideTextStaysInItsStatusLine(t *testing.T) {
	w := newWorld(t)
	w.outcomes["a 10.42.1.5:80"] = agentSays(tunnel.ErrRefused, "no\r\nX-Forged: 1\r\n\r\n\x1b[2J"+strings.Repeat("é", 5000))
	response, err := http.ReadResponse(bufio.NewReader(serve(t, w).send(connectTo("10.42.1.5:80"))), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	equal(t, "body", string(body), response.Status+"\n")
	equal(t, "reason", response.Header.Get("Postern-Reason"), "agent-refused")
	if response.Header.Get("X-Forged") != "" || strings.ContainsFunc(response.Status, unicode.IsControl) || len(response.Status) > 2*maxMessage {
		t.Errorf("got %q with %v", response.Status, response.Header)
	}
}

func FuzzReadHead(f *testing.F) {
	for _, seed := range []string{connectTo("a:1") + "early", "\r\nCONNECT a:1 HTTP/1.0\n\n", "GET / HTTP/1.1\r\n", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		read := func(r io.Reader) string {
			h, err := readHead(r)
			if err != nil {
				return err.Error()
			}
			rest, _ := io.ReadAll(r)
			return fmt.Sprintf("%q %q %q", h.target, h.proto, string(h.early)+string(rest))
		}
		whole, trickled := read(strings.NewReader(input)), read(iotest.OneByteReader(strings.NewReader(input)))
		if whole != trickled || strings.ContainsAny(whole, "\r\n") {
			t.Errorf("at once: %s; byte by byte: %s", whole, trickled)
		}
	})
}

func FuzzParseTarget(f *testing.F) {
	for _, seed := range []string{"10.42.0.3:443", "[::FFFF:10.42.0.3]:0443", "Example.COM.:1", "[a]:1", "1.2.3.4.:5"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, failure := parseTarget(text)
		if failure != nil {
			return
		}
		if again, failure := parseTarget(parsed.String()); failure != nil || again != parsed || parsed.ip.Is4In6() {
			t.Errorf("%q gave %+v, which reads back as %+v, %v", text, parsed, again, failure)
		}
	})
}
