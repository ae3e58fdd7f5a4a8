package join

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newAuthorities(t *testing.T) *pki.Authorities {
	t.Helper()
	dir := t.TempDir()
	if err := must(pki.NewBundle()).Write(dir); err != nil {
		t.Fatal(err)
	}
	return must(pki.Open(dir))
}

// serve runs a supervisor with a certificate from ca, and returns its URL.
func serve(t *testing.T, ca *pki.CA, handler http.Handler) string {
	t.Helper()
	leaf := must(pki.NewKeeper(t.TempDir(), 0, nil).Ensure("s", ca, pki.Spec{Hosts: []string{ServerName}, Server: true}))
	server := httptest.NewUnstartedServer(handler)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*leaf.Certificate()}, MinVersion: tls.VersionTLS13}
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.URL
}

func TestAnImpostorLearnsNoToken(t *testing.T) {
	genuine, impostor := newAuthorities(t), newAuthorities(t)
	desk := &Desk{authorities: genuine, gate: NewGate(genuine, token.Secrets{Agent: "hunter2"}, nil, nil, slog.New(slog.DiscardHandler))}
	url := serve(t, genuine.Server, desk.Routes()[0].Handler)
	short, full := token.Token{Password: "hunter2"}, token.Full(genuine.Server.PEM, "node", "hunter2")
	for _, given := range []token.Token{short, full} {
		if client, err := Learn(t.Context(), url, given); err != nil || string(client.CA) != string(genuine.Server.PEM) {
			t.Fatalf("from the genuine server: %v", err)
		}
	}

	showing := func(ca []byte) string {
		return serve(t, impostor.Server, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, password, _ := r.BasicAuth(); password != "" || strings.Contains(fmt.Sprint(r.Header), "hunter2") {
				t.Error("the impostor was sent the token")
			}
			w.Header().Set(proofHeader, r.Header.Get(proofHeader))
			_, _ = w.Write(ca)
		}))
	}
	for given, cause := range map[token.Token]string{short: "does not know the token", full: "but the token pins"} {
		if _, err := Learn(t.Context(), showing(impostor.Server.PEM), given); !Final(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("with its own CA: %v; want %q", err, cause)
		}
	}
	// The CA certificate is public, so showing it must not be enough.
	if _, err := must(Learn(t.Context(), showing(genuine.Server.PEM), full)).Join(t.Context(), Request{}); !errors.Is(err, ErrUntrusted) {
		t.Errorf("with a copy of the genuine CA: %v", err)
	}
}

func TestANodesServingCertificateCannotPassForAServer(t *testing.T) {
	a := newAuthorities(t)
	key, _, _ := pki.NewKey()
	ca, spec := (&Desk{authorities: a}).profile(ForKubeletServing, nodeinfo.Description{Name: "edge", ExternalDNS: []string{ServerName}}, "")
	cert := must(pki.ParseCert(must(ca.Sign(key.Public(), spec))))
	err := TLSConfig(a.Server.PEM, nil).VerifyConnection(tls.ConnectionState{PeerCertificates: []*x509.Certificate{cert}})
	if cert.VerifyHostname(ServerName) != nil || !errors.Is(err, ErrUntrusted) {
		t.Errorf("got %v, want the name granted and the authority refused", err)
	}
}

func TestANameStaysWithItsOwner(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		coin := func() bool { return random.IntN(2) == 0 }
		old := mirror.Entry[record]{Revision: 1, Value: record{ID: "owner", PasswordHash: hash("owner's"), Server: coin()}}
		request := Request{Password: []string{"owner's", "other"}[random.IntN(2)], Server: coin()}
		by := []credential{{}, {serverToken: true}, {nodeID: "owner"}, {nodeID: "other"}}[random.IntN(4)]
		next, err := successor(old, request, by)

		owner := by.nodeID == "owner" || (by.nodeID == "" && request.Password == "owner's")
		rebuilt := by.serverToken && request.Server && old.Value.Server
		switch {
		case (err == nil) != (owner || rebuilt):
			t.Fatalf("%+v by %+v on %+v: %v", request, by, old, err)
		case err == nil && (next.ID == "owner") != owner:
			t.Fatalf("%+v by %+v: the former certificates hold: %v", request, by, next.ID == "owner")
		case next.Server && !old.Value.Server && !by.serverToken:
			t.Fatalf("%+v became a server without the server token", request)
		}
	}
}

func TestGuessingIsSlowedForOneAddressAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g guesses
		try := func(remote string, wrong bool) bool {
			settle, allowed := g.begin(t.Context(), remote)
			if allowed {
				settle(wrong)
			}
			return allowed
		}
		var tried atomic.Int32
		var all sync.WaitGroup
		for i := range 5 * wrongBurst {
			all.Go(func() {
				if try(fmt.Sprintf("[2001:db8::%x]:1", i), true) {
					tried.Add(1)
				}
			})
			if !try("192.0.2.1:1", false) {
				t.Error("a right token was held back")
			}
		}
		if all.Wait(); tried.Load() != wrongBurst {
			t.Errorf("%d guesses were tried, want %d", tried.Load(), wrongBurst)
		}
		if time.Sleep(time.Second); !try("[2001:db8::1]:1", false) {
			t.Error("the address is still shut out")
		}
	})
}

func TestOnlyTheServersOwnFaultsAreWorthRetrying(t *testing.T) {
	for status, final := range map[int]bool{400: true, 401: true, 403: true, 429: false, 503: false} {
		err := Check(&http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader("no\x1b[2J\n"))})
		if Final(err) != final || errors.Is(err, tunnel.ErrTryLater) == final || err.Error() != "no?[2J" {
			t.Errorf("status %d: %q, final %v", status, err, Final(err))
		}
	}
}
