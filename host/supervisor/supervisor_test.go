package supervisor_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
)

func start(t *testing.T, apiAddress string) *supervisor.Server {
	t.Helper()
	count := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n, err := io.Copy(io.Discard, r.Body)
		fmt.Fprintf(w, "supervisor: %d certificates, %d bytes, %v", len(r.TLS.PeerCertificates), n, err)
	})
	options := supervisor.Options{Address: "127.0.0.1:0", APIAddress: apiAddress, Certificate: tunneltest.Certificate}
	s := supervisor.New(options, []supervisor.Route{{Pattern: "/v1-postern/count", Handler: count}}, slog.New(slog.DiscardHandler))
	if err := s.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

func startAPI(t *testing.T) *httptest.Server {
	api := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprintf(w, "api: %s, %d bytes", r.Proto, n)
	}))
	api.EnableHTTP2 = true
	api.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	api.StartTLS()
	t.Cleanup(api.Close)
	return api
}

func post(t *testing.T, client *http.Client, s *supervisor.Server, size int) string {
	t.Helper()
	response, err := client.Post("https://"+s.Addr().String()+"/v1-postern/count", "", strings.NewReader(strings.Repeat("x", size)))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

func nodeClient(config *tls.Config) *http.Client {
	return &http.Client{Transport: supervisor.Transport(config)}
}

func TestOnePortServesNodesAndPassesTheRestToTheAPIServer(t *testing.T) {
	api := startAPI(t)
	s := start(t, api.Listener.Addr().String())
	config := tunneltest.ClientTLS()
	config.Certificates = []tls.Certificate{*tunneltest.Certificate()}
	if got := post(t, nodeClient(config), s, 10); got != "supervisor: 1 certificates, 10 bytes, <nil>" {
		t.Errorf("a node got %q", got)
	}
	// This client trusts only the API server's certificate, so the handshake is with that.
	if got := post(t, api.Client(), s, 5<<20); got != "api: HTTP/2.0, 5242880 bytes" {
		t.Errorf("an API client got %q", got)
	}
	response, err := http.Get("http://" + s.Addr().String())
	if err != nil || response.StatusCode != http.StatusBadRequest {
		t.Fatalf("plain HTTP got %v, %v; want the API server's 400", response, err)
	}
	response.Body.Close()
}

func TestNodesAreServedWhileTheAPIServerIsDown(t *testing.T) {
	api := startAPI(t)
	s := start(t, api.Listener.Addr().String())
	api.Close()
	if _, err := api.Client().Get("https://" + s.Addr().String()); err == nil {
		t.Error("an API client was answered")
	}
	if got := post(t, nodeClient(tunneltest.ClientTLS()), s, 0); !strings.HasPrefix(got, "supervisor") {
		t.Errorf("a node got %q", got)
	}
}

func TestPortOfItsOwnServesAnyClientButProxiesForNone(t *testing.T) {
	s := start(t, "")
	ordinary := &http.Client{Transport: &http.Transport{TLSClientConfig: tunneltest.ClientTLS()}}
	if got := post(t, ordinary, s, 1<<20+1); !strings.Contains(got, "too large") {
		t.Errorf("a body past the limit got %q", got)
	}
	c, err := supervisor.Dial(t.Context(), s.Addr().String(), tunneltest.ClientTLS())
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	fmt.Fprintf(c, "CONNECT %[1]s HTTP/1.1\r\nHost: %[1]s\r\nConnection: close\r\n\r\n", s.Addr())
	if got, _ := io.ReadAll(c); !strings.HasPrefix(string(got), "HTTP/1.1 404") {
		t.Errorf("CONNECT got %q", got)
	}
}

func TestCloseEndsSilentAndPassedConnections(t *testing.T) {
	api := startAPI(t)
	s := start(t, api.Listener.Addr().String())
	silent, err := net.Dial("tcp", s.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	passed, err := tls.Dial("tcp", s.Addr().String(), api.Client().Transport.(*http.Transport).TLSClientConfig)
	if err != nil {
		t.Fatal(err)
	}
	defer passed.Close()
	s.Close()
	for _, c := range []net.Conn{silent, passed} {
		_, _ = io.Copy(io.Discard, c)
		if _, err := c.Read(make([]byte, 1)); err == nil {
			t.Errorf("%T is still open", c)
		}
	}
}

func TestPortInUseNamesTheKey(t *testing.T) {
	taken := start(t, "").Addr().String()
	for api, key := range map[string]string{"": "supervisor-port", "127.0.0.1:1": "https-listen-port"} {
		err := supervisor.New(supervisor.Options{Address: taken, APIAddress: api}, nil, slog.New(slog.DiscardHandler)).Start()
		if err == nil || !strings.Contains(err.Error(), taken+" is already in use") || !strings.Contains(err.Error(), key) {
			t.Errorf("got %v, want %s named", err, key)
		}
	}
}
