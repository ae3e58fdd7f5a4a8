package supervisor

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/internal/webproxy"
)

// serverName is never looked up: only the proxy hears of it.
const serverName = "server.invalid:6443"

func setProxy(t *testing.T, proxy, exempt string) {
	for name, value := range map[string]string{"HTTPS_PROXY": proxy, "NO_PROXY": exempt} {
		t.Setenv(name, value)
		t.Setenv(strings.ToLower(name), value)
	}
}

func TestDialGoesThroughTheProxyAndKeepsItsPasswordOutOfErrors(t *testing.T) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", r.Header.Get("Proxy-Authorization"))
		if _, password, _ := r.BasicAuth(); password != "s@cret" || r.Method != http.MethodConnect || r.Host != serverName {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		c, _, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n")
		_, _ = io.CopyN(c, c, 2)
	}))
	defer proxy.Close()
	address := proxy.Listener.Addr().String()

	setProxy(t, "http://node:s%40cret@"+address, "")
	c, err := DialTCP(t.Context(), serverName)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	_, _ = io.WriteString(c, "hi")
	if got, _ := io.ReadAll(c); string(got) != "hi" {
		t.Errorf("read %q", got)
	}

	for value, want := range map[string]string{"http://node:hunter2@" + address: "407", "socks5://node:hunter2@" + address: "no HTTP proxy"} {
		setProxy(t, value, "")
		if _, err := DialTCP(t.Context(), serverName); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q and no password", err, want)
		}
	}
}

func TestNoProxyExemptsAServer(t *testing.T) {
	setProxy(t, "127.0.0.1:3128", ".invalid,192.0.2.0/24")
	for hostport, want := range map[string]bool{serverName: false, "192.0.2.1:6443": false, "127.0.0.1:6443": false, "server.example:6443": true} {
		if proxy, err := webproxy.For(hostport); err != nil || (proxy != nil) != want {
			t.Errorf("%s: proxy %v, %v", hostport, proxy, err)
		}
	}
}

func TestFreshAttemptOvertakesAnUnansweredOneWhichIsThenClosed(t *testing.T) {
	late, lateFar := net.Pipe()
	prompt, _ := net.Pipe()
	var attempts atomic.Int32
	answer := make(chan struct{})
	got, err := firstAnswer(t.Context(), time.Millisecond, func() (net.Conn, error) {
		switch attempts.Add(1) {
		case 1:
			<-answer
			return late, nil
		case 2:
			return prompt, nil
		}
		<-answer
		return nil, errors.New("too late")
	})
	if got != prompt || err != nil {
		t.Fatalf("got %v, %v", got, err)
	}
	close(answer)
	if _, err := lateFar.Read(nil); !errors.Is(err, io.EOF) {
		t.Errorf("the late connection: %v", err)
	}
}
