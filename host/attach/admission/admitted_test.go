package admission

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/attach/accounts"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

type sessions map[string]bool

func (s sessions) Agent(node string) (tunnel.AgentInfo, bool) { return tunnel.AgentInfo{}, s[node] }
func (s sessions) Evict(node, _ string)                       { delete(s, node) }

func newGate(t *testing.T, password string) (*Gate, sessions) {
	log, live := slog.New(slog.DiscardHandler), sessions{}
	g, err := NewGate(&config.Config{}, &roots.Roots{Secrets: token.Secrets{Agent: password}}, nil, routes.NewIndex(log, routes.Networks{}), log)
	if err != nil {
		t.Fatal(err)
	}
	g.Guard(live)
	g.synced.Store(true)
	return g, live
}

func TestABoundCredentialOutranksTheJoinToken(t *testing.T) {
	g, live := newGate(t, "")
	open := func(by proof) error {
		err := g.admit("edge", admission{proof: by}, true)
		if err == nil && by == byCertificate && live["edge"] {
			t.Error("the join token's session was left open")
		}
		live["edge"] = live["edge"] || err == nil
		return err
	}
	for _, by := range []proof{byJoinToken, byJoinToken, byCertificate} {
		if err := open(by); err != nil {
			t.Fatalf("a free node, or one held by the join token, was refused: %v", err)
		}
	}
	if open(byJoinToken) == nil {
		t.Error("the join token displaced a certificate")
	}
	if delete(live, "edge"); open(byJoinToken) == nil {
		t.Error("the join token slipped in while the agent reconnected")
	}
	for range graceSweeps + 1 {
		g.sweep()
	}
	if open(byJoinToken) != nil {
		t.Error("the node stays closed after its agent has left")
	}
}

func TestSessionsEndWithTheirTokensObject(t *testing.T) {
	g, live := newGate(t, "")
	g.index.SetNode(&routes.Node{Name: "kept", UID: "1"})
	g.index.SetNode(&routes.Node{Name: "rebuilt", UID: "new"})
	for _, h := range []accounts.Holder{{Node: "kept", NodeUID: "1"}, {Node: "rebuilt", NodeUID: "old"}, {Node: "podless", Pod: accounts.Pod{Name: "agent"}}} {
		live[h.Node] = g.admit(h.Node, admission{proof: byAccount, holder: h}, true) == nil
	}
	for range graceSweeps {
		g.sweep()
	}
	if len(live) != 3 {
		t.Fatalf("a drain was cut short: %v", live)
	}
	if g.sweep(); len(live) != 1 || !live["kept"] || len(g.admitted) != 1 {
		t.Errorf("left: %v", live)
	}
}

func TestWrongTokensBehindABalancerShutNobodyOut(t *testing.T) {
	for _, password := range []string{token.NewPassword(), "guessable"} {
		synctest.Test(t, func(t *testing.T) {
			g, _ := newGate(t, password)
			try := func(password string) error {
				r := httptest.NewRequest(http.MethodGet, "/", nil)
				r.Header, _ = attach.Claim{Node: "edge"}.Header()
				r.SetBasicAuth(token.AgentUser, password)
				_, err := g.Node(r)
				return err
			}
			began := time.Now()
			for range 30 {
				if try("wrong") == nil || try("") == nil {
					t.Fatal("a wrong token was admitted")
				}
			}
			if time.Since(began) < 9*time.Second {
				t.Errorf("30 guesses took %s", time.Since(began))
			}
			if err := try(password); err != nil {
				t.Errorf("a token of %d bytes: %v", len(password), err)
			}
		})
	}
}

func TestRelaysCoverTheAddressAndMatchTheSelector(t *testing.T) {
	g, _ := newGate(t, "")
	for name, rule := range map[string]string{"fit": "10.0.0.0/8", "port": "10.0.0.0/8:22", "unlabelled": "10.0.0.0/8", "nodeless": "10.0.0.0/8"} {
		allow, _ := config.ParseAllowRule(rule)
		_ = g.admit(name, admission{allow: []config.AllowRule{allow}}, true)
	}
	relay := sdk.NewLabels(map[string]string{"relay": "true"})
	for _, node := range []*routes.Node{{Name: "fit", Labels: relay}, {Name: "port", Labels: relay}, {Name: "unlabelled"}} {
		g.index.SetNode(node)
	}
	relays, _ := g.Relays("relay=true")
	if have := relays(netip.MustParseAddrPort("10.1.2.3:443")); !slices.Equal(have, []string{"fit"}) {
		t.Errorf("have %v", have)
	}
}
