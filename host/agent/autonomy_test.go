package agent

import (
	"crypto/x509"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/postern-project/postern/host/agent/internal/autonomy"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

func TestARouterThatAnswersForTheServerIsNoRefusal(t *testing.T) {
	router := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	router.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	router.StartTLS()
	defer router.Close()
	options := Options{Seed: router.Listener.Addr().String(), Token: token.Token{Password: "secret"}}
	n := must(NewNode(options, datadir.Dir(t.TempDir()), nodeinfo.Description{Name: "shop", Autonomous: true}, slog.New(slog.DiscardHandler)))
	n.offline = autonomy.New("shop", n.dir.autonomy(), n.log)
	ca, grant := must(pki.DeriveCA("test", [32]byte{})), join.Grant{Certificates: map[join.Purpose]string{}}
	for purpose, der := range n.request.Keys {
		grant.Certificates[purpose] = string(must(ca.Sign(must(x509.ParsePKIXPublicKey(der)), pki.Spec{CommonName: "shop", Lifetime: time.Hour})))
	}
	n.identity.Store(must(n.dir.save(ca.PEM, grant, storedCluster{})))
	cache := filepath.Join(n.dir.autonomy(), "cache")
	if err := os.MkdirAll(cache, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := n.Start(t.Context()); err != nil {
		t.Errorf("the node does not start: %v", err)
	}
	if _, err := os.Stat(cache); err != nil {
		t.Errorf("the cache is gone: %v", err)
	}
}
