package join

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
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
	service := &Service{authorities: genuine, gate: NewGate(genuine, token.Secrets{Agent: "hunter2"}, nil, nil, slog.New(slog.DiscardHandler))}
	url := serve(t, genuine.Server, service.Routes()[0].Handler)
	short, full := token.Token{Password: "hunter2"}, token.Full(genuine.Server.PEM, "node", "hunter2")
	for _, given := range []token.Token{short, full} {
		if learnt, err := Learn(t.Context(), url, given); err != nil || string(learnt.CA) != string(genuine.Server.PEM) {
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
	ca, spec := (&Service{authorities: a}).profile(ForKubeletServing, admit.Record{Node: nodeinfo.Description{Name: "edge", ExternalDNS: []string{ServerName}}})
	cert := must(pki.ParseCert(must(ca.Sign(key.Public(), spec))))
	err := TLSConfig(a.Server.PEM, nil).VerifyConnection(tls.ConnectionState{PeerCertificates: []*x509.Certificate{cert}})
	if cert.VerifyHostname(ServerName) != nil || !errors.Is(err, ErrUntrusted) {
		t.Errorf("got %v, want the name granted and the authority refused", err)
	}
}
