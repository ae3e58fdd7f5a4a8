package agent

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/join"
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

type lineWriter func(string)

func (w lineWriter) Write(p []byte) (int, error) { w(string(p)); return len(p), nil }

func TestAClockThatIsBehindIsNamedAndWaitedOut(t *testing.T) {
	key, _, _ := pki.NewKey()
	// One self-signed certificate is both the CA and the server's, so it is issued anew to move "this machine's" clock.
	issue := func(begins time.Time) *tls.Certificate {
		template := &x509.Certificate{
			DNSNames: []string{join.ServerName}, NotBefore: begins, NotAfter: begins.Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
		}
		return &tls.Certificate{Certificate: [][]byte{must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))}, PrivateKey: key}
	}
	early, timely := issue(time.Now().Add(time.Minute)), issue(time.Now().Add(-time.Minute))
	var shown atomic.Pointer[tls.Certificate]
	shown.Store(early)
	var ca []byte
	for _, cert := range []*tls.Certificate{early, timely} {
		ca = append(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Certificate[0]})...)
	}
	signer := must(pki.DeriveCA("test", [32]byte{}))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == join.CAPath {
			_, _ = w.Write(ca)
			return
		}
		var request join.Request
		_ = json.NewDecoder(r.Body).Decode(&request)
		grant := join.Grant{Certificates: map[join.Purpose]string{}}
		for purpose, der := range request.Keys {
			grant.Certificates[purpose] = string(must(signer.Sign(must(x509.ParsePKIXPublicKey(der)), pki.Spec{CommonName: "edge"})))
		}
		_ = json.NewEncoder(w).Encode(grant)
	}))
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{*shown.Load()}}, nil
	}}
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.StartTLS()
	defer server.Close()

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	log := slog.New(slog.NewTextHandler(lineWriter(func(line string) {
		if strings.Contains(line, "this machine's clock says") {
			shown.Store(timely)
		} else if strings.Contains(line, "Cannot join") {
			t.Errorf("the clock is not named: %s", line)
			cancel()
		}
	}), nil))
	options := Options{Seed: server.Listener.Addr().String(), Token: token.Full(ca, token.AgentUser, "secret")}
	n := must(NewNode(options, datadir.Dir(t.TempDir()), nodeinfo.Description{Name: "edge"}, log))
	if err := n.Start(ctx); err != nil || shown.Load() != timely {
		t.Errorf("the node did not join once its clock was right: %v", err)
	}
}
