package accounts

import (
	"context"
	"crypto"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/tunnel"
)

const account = "system:serviceaccount:postern-system:postern-agent"

func newKey(t testing.TB) crypto.Signer {
	key, _, err := pki.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func mint(t testing.TB, key crypto.Signer, edit func(*claims)) string {
	c := claims{Claims: jwt.Claims{Subject: account, Audience: jwt.Audience{"postern"}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour))}}
	c.Kubernetes.Node.Name = "edge"
	if edit != nil {
		edit(&c)
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: key, KeyID: "k"}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	text, err := jwt.Signed(signer).Claims(c).Serialize()
	if err != nil {
		t.Fatal(err)
	}
	return text
}

// verifier has fetched key from an API server that answers reviews with an HTTP status and a verdict.
func verifier(t *testing.T, key crypto.Signer, status int, genuine bool) (v *Verifier, reviews *atomic.Int32) {
	reviews = new(atomic.Int32)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == keysPath {
			_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public(), KeyID: "k"}}})
			return
		}
		reviews.Add(1)
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(authenticationv1.TokenReview{Status: authenticationv1.TokenReviewStatus{
			Authenticated: genuine, Audiences: []string{"postern"},
			User: authenticationv1.UserInfo{Username: account, Extra: map[string]authenticationv1.ExtraValue{nodeNameKey: {"edge"}}},
		}})
	}))
	t.Cleanup(api.Close)
	cfg, err := config.Parse(config.RoleServer, "--kubeconfig=in-cluster", "--data-dir="+t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	start := func() *Verifier {
		return New(cfg, datadir.Dir(cfg.DataDir), kubernetes.NewForConfigOrDie(&rest.Config{Host: api.URL, QPS: -1}), slog.New(slog.DiscardHandler))
	}
	if err := start().keys.refresh(t.Context()); err != nil {
		t.Fatal(err)
	}
	// This one has the keys from the disk alone.
	return start(), reviews
}

func TestKeysDecideOnlyWhenTheAPIServerDoesNot(t *testing.T) {
	key, other := newKey(t), newKey(t)
	ago := jwt.NewNumericDate(time.Now().Add(-time.Hour))
	const up, down = http.StatusCreated, http.StatusInternalServerError
	for name, c := range map[string]struct {
		token   string
		status  int
		genuine bool
		fault   string
		later   bool
	}{
		"reviewed":              {token: mint(t, key, nil), status: up, genuine: true},
		"reviewed, new key":     {token: mint(t, other, nil), status: up, genuine: true},
		"signed, but revoked":   {token: mint(t, key, nil), status: up, fault: "does not accept"},
		"review names another":  {token: mint(t, key, func(c *claims) { c.Kubernetes.Node.Name = "other" }), status: up, genuine: true, fault: "does not confirm"},
		"no right to review":    {token: mint(t, key, nil), status: http.StatusForbidden, fault: "rbac.yaml", later: true},
		"down":                  {token: mint(t, key, nil), status: down},
		"down, another's key":   {token: mint(t, other, nil), status: down, fault: "no cached key", later: true},
		"down, expired":         {token: mint(t, key, func(c *claims) { c.Expiry = ago }), status: down, fault: "expired"},
		"down, endless":         {token: mint(t, key, func(c *claims) { c.Expiry = nil }), status: down, fault: "never expires"},
		"down, other audience":  {token: mint(t, key, func(c *claims) { c.Audience = nil }), status: down, fault: "audience"},
		"down, another account": {token: mint(t, key, func(c *claims) { c.Subject += "2" }), status: down, fault: "only " + account},
		"down, no node":         {token: mint(t, key, func(c *claims) { c.Kubernetes.Node.Name = "" }), status: down, fault: "no node"},
		"down, unsigned":        {token: "eyJhbGciOiJub25lIn0." + strings.Split(mint(t, key, nil), ".")[1] + ".", status: down, fault: "does not hold"},
	} {
		v, _ := verifier(t, key, c.status, c.genuine)
		holder, reviewed, err := v.Verify(t.Context(), c.token)
		if c.fault == "" && (err != nil || holder.Node != "edge" || reviewed != (c.status == up)) {
			t.Errorf("%s: have %v, reviewed %t, %v", name, holder, reviewed, err)
		}
		if c.fault != "" && (err == nil || !strings.Contains(err.Error(), c.fault) || errors.Is(err, tunnel.ErrTryLater) != c.later) {
			t.Errorf("%s: have %v, want %q", name, err, c.fault)
		}
	}
}

func TestHangingUpDoesNotSkipTheReview(t *testing.T) {
	key := newKey(t)
	v, _ := verifier(t, key, http.StatusCreated, false)
	revoked := mint(t, key, nil)
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	for _, ctx := range []context.Context{gone, t.Context()} {
		if _, _, err := v.Verify(ctx, revoked); err == nil {
			t.Fatal("a revoked token was admitted")
		}
	}
}

func TestStrangersNeitherFloodTheAPIServerNorShutAgentsOut(t *testing.T) {
	key, other := newKey(t), newKey(t)
	v, reviews := verifier(t, key, http.StatusCreated, true)
	v.strangers = rate.NewLimiter(0, 3)
	for range 20 {
		_, _, _ = v.Verify(t.Context(), mint(t, other, nil))
	}
	if _, _, err := v.Verify(t.Context(), mint(t, key, nil)); err != nil || reviews.Load() != 4 {
		t.Errorf("%d reviews, want 4; error %v", reviews.Load(), err)
	}
}

func FuzzOnlyTheSignedClaimsPass(f *testing.F) {
	key := newKey(f)
	ring := &keyring{keys: []jose.JSONWebKey{{Key: key.Public(), KeyID: "k"}}}
	f.Add(mint(f, key, nil))
	f.Add(mint(f, newKey(f), func(c *claims) { c.Kubernetes.Node.Name = "other" }))
	f.Fuzz(func(t *testing.T, text string) {
		token, c, err := parse(text)
		if err == nil && c.check(account, "postern", time.Now()) == nil && ring.signed(token) && c.holder().Node != "edge" {
			t.Fatalf("admitted %v", c.holder())
		}
	})
}
