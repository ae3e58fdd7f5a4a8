package roots

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

func load(dir, text string) (*Roots, error) {
	cfg := &config.Config{}
	cfg.Token = text
	return Load(cfg, datadir.Dir(dir), slog.New(slog.DiscardHandler))
}

// If this fails, an upgrade would cut off every agent that pins the CA.
func TestRootsNeverChange(t *testing.T) {
	r, err := Derive("a-server-token-of-good-length")
	if err != nil {
		t.Fatal(err)
	}
	const want = "64e7770114da008451546f1fd48b9d01e7c26594e92fedbb692784aa14dcf1aa " +
		"a815bff2b47d77523b073832c9c43659807d46a7178435292a1ec8f5296d80e2 86a369b505eba8d929e3c6965e6c6723"
	if have := token.HashCA(r.Tunnel.PEM) + " " + token.HashCA(r.Egress.PEM) + " " + r.Secrets.Agent; have != want {
		t.Errorf("have %s", have)
	}
}

func TestServersWithOneTokenShareTheirRoots(t *testing.T) {
	dir := datadir.Dir(t.TempDir())
	first, err := load(string(dir), "")
	if err != nil {
		t.Fatal(err)
	}
	written, _ := config.ReadTokenFile(dir.TokenFile())
	for name, c := range map[string]struct {
		dir, token string
		same       bool
	}{"a restart": {string(dir), "", true}, "a second server": {t.TempDir(), written, true}, "another cluster": {t.TempDir(), "", false}} {
		r, err := load(c.dir, c.token)
		if err != nil || r.Tunnel.Cert.Equal(first.Tunnel.Cert) != c.same || (r.Secrets == first.Secrets) != c.same {
			t.Errorf("%s: want the same roots: %t; error %v", name, c.same, err)
		}
	}
	agent, _ := config.ReadTokenFile(dir.AgentTokenFile())
	if _, err := load(t.TempDir(), agent); err == nil || !strings.Contains(err.Error(), "agent token") {
		t.Errorf("the agent token as a server's: %v", err)
	}
}

func TestAManagedServersTokenIsNotOverwritten(t *testing.T) {
	dir := datadir.Dir(t.TempDir())
	for _, path := range []string{filepath.Join(dir.TLS(), pki.ServerCAFile), dir.TokenFile()} {
		if err := atomicfile.Write(path, []byte("kept"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	_, err := load(string(dir), "another")
	if text, _ := os.ReadFile(dir.TokenFile()); err == nil || string(text) != "kept" {
		t.Errorf("the token is now %q, and the error %v", text, err)
	}
}
