package bootstrap

import (
	"bytes"
	"context"
	"crypto/hpke"
	"crypto/tls"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

type fixedVault []byte

func (fixedVault) Joining() bool                                     { return false }
func (v fixedVault) Sealed(context.Context) ([]byte, error)          { return v, nil }
func (v fixedVault) Propose(context.Context, []byte) ([]byte, error) { return v, nil }

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func load(t *testing.T, dir datadir.Dir, sealed []byte, args ...string) (*Identity, error) {
	t.Helper()
	cfg, err := config.Parse(config.RoleServer, args...)
	check(t, err)
	return Load(t.Context(), cfg, dir, fixedVault(sealed), slog.New(slog.DiscardHandler))
}

// rotated returns id with both tokens replaced.
func rotated(id *Identity) *Identity {
	next := id.clone()
	next.history.retire(id.Secrets.Server, time.Now())
	next.history.retire(id.Secrets.Agent, time.Now())
	next.Secrets = token.Secrets{Server: "new", Agent: "new agent"}
	next.succeed(id)
	return next
}

func TestAServerThatMissedTheNewTokenGetsIt(t *testing.T) {
	old := newIdentity(t, "old")
	key, err := handoverKEM.GenerateKey()
	check(t, err)
	private, err := key.Bytes()
	check(t, err)
	ciphertext, err := hpke.Seal(key.PublicKey(), hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(handoverInfo), []byte("new"))
	check(t, err)
	next := rotated(old)
	next.handover = [][]byte{[]byte("another server's"), ciphertext}
	sealed, err := next.Seal()
	check(t, err)

	t.Run("by its key, whichever token it is started with", func(t *testing.T) {
		dir := datadir.Dir(t.TempDir())
		check(t, old.Write(dir, 1), writeJSON(handoverFile(dir), handoverKey{"r", private}))
		// The datastore's file may be behind its log.
		id, err := load(t, dir, nil, "--token=new")
		check(t, err)
		if id, err = id.open(dir, sealed); err != nil || id.Secrets != next.Secrets {
			t.Fatalf("the start did not get the new tokens: %v", err)
		}
		if TokenFor(dir, sealed, token.Token{Password: "old"}).Password != "new" {
			t.Error("a reset would not get the new token")
		}
	})
	t.Run("without a key, only from its operator", func(t *testing.T) {
		dir := datadir.Dir(t.TempDir())
		check(t, old.Write(dir, 1))
		if _, err := old.open(dir, sealed); !errors.Is(err, ErrWrongToken) {
			t.Fatalf("the old token gave %v", err)
		}
		if id, err := load(t, dir, sealed, "--token=new"); err != nil || id.Secrets != next.Secrets {
			t.Fatalf("the new token did not start it: %v", err)
		}
		if id, err := load(t, dir, sealed, "--token=old", "--agent-token="+old.Secrets.Agent); err != nil || id.Secrets != next.Secrets || id.takesAgentToken(old.Secrets.Agent) {
			t.Fatalf("a stale configuration failed the start or undid the rotation: %v", err)
		}
		older, err := old.Seal()
		check(t, err)
		if TokenFor(dir, older, token.Token{Password: "old"}).Password != "old" || !strings.Contains(FindToken(dir, older), "former-tokens") {
			t.Error("an older snapshot cannot be restored")
		}
	})
}

type joiningVault struct{ fixedVault }

func (joiningVault) Joining() bool { return true }

func TestAServerRejoinsAClusterThatWasRestoredToBeforeARotation(t *testing.T) {
	restored, theirs, ours := newIdentity(t, "old"), datadir.Dir(t.TempDir()), datadir.Dir(t.TempDir())
	sealed, err := restored.Seal()
	check(t, err, restored.Write(theirs, 1), rotated(restored).Write(ours, 1))
	authorities, err := pki.Open(theirs.TLS())
	check(t, err)
	leaf, err := pki.NewKeeper(t.TempDir(), 0, nil).Ensure("s", authorities.Server, pki.Spec{Hosts: []string{join.ServerName}, Server: true})
	check(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case r.URL.Path == join.CAPath:
			_, _ = w.Write(restored.Bundle[pki.ServerCAFile])
		case password == "old":
			_ = json.NewEncoder(w).Encode(Offer{Sealed: sealed, Endpoints: []string{"https://192.0.2.1:2379"}})
		default:
			http.Error(w, "the token is wrong", http.StatusUnauthorized)
		}
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*leaf.Certificate()}, MinVersion: tls.VersionTLS13}
	server.StartTLS()
	defer server.Close()
	cfg, err := config.Parse(config.RoleServer, "--server="+server.URL, "--token-file="+theirs.TokenFile())
	check(t, err)
	id, err := Load(t.Context(), cfg, ours, joiningVault{}, slog.New(slog.DiscardHandler))
	if err != nil || id.Secrets != restored.Secrets {
		t.Fatalf("it did not join with the configured token: %v", err)
	}
}

func TestBadRotationsAreRefused(t *testing.T) {
	id := rotated(newIdentity(t, "old"))
	for order, want := range map[TokenRotation]string{
		{New: "next"}:                          "",
		{New: "next", Old: "new"}:              "",
		{New: "new", Old: "old"}:               "", // the same command again
		{New: "next", Old: "old"}:              "not the present token",
		{New: "next", Old: "new", Agent: true}: "not the present token",
		{New: "old"}:                           "was replaced at",
		{New: "old", Agent: true}:              "was replaced at",
		{New: "new agent"}:                     "the same",
		{New: "new", Agent: true}:              "the same",
		{New: "K10" + strings.Repeat("0", 64) + "::server:next"}: "another cluster",
	} {
		next, err := token.Parse(order.New)
		check(t, err)
		if err := id.checkRotation(order, next); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", order, err, want)
		}
	}
}

func TestOnlyKeysForSecretsShutTheFirstReleaseOut(t *testing.T) {
	id := rotated(newIdentity(t, "old"))
	encrypted := keyring.Encrypted(keyring.NewKey("aescbc", time.Now()))
	for _, c := range []struct {
		ring   keyring.Ring
		format string
	}{{keyring.Ring{}, `"format":1`}, {encrypted.Disable(), `"format":2`}, {encrypted.Disable().Finish(), `"format":1`}} {
		id.Encryption = c.ring
		if sealed, err := id.Seal(); err != nil || !bytes.Contains(sealed, []byte(c.format)) {
			t.Errorf("%d keys: want %s; %v", len(c.ring.Keys), c.format, err)
		}
	}
}
