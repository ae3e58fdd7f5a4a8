// Package admission says which node's agent a request to an attached server comes from.
package admission

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/gorilla/websocket"
	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/attach/accounts"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/certfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
)

// proof is a kind of credential, as messages name it.
type proof string

const (
	byCertificate proof = "certificate"
	byAccount     proof = "service-account token"
	// byJoinToken alone is tied to no node.
	byJoinToken proof = "join token"
)

// Sessions is what a Gate needs of a *tunnel.Server.
type Sessions interface {
	Agent(node string) (tunnel.AgentInfo, bool)
	Evict(node, why string)
}

// Gate admits agents, and remembers on what grounds.
type Gate struct {
	agentCA  *certfile.Pool // nil without agent-ca-file
	accounts *accounts.Verifier
	tokens   *join.TokenGate
	index    *routes.Index
	synced   atomic.Bool // index has seen the whole cluster
	sessions Sessions
	log      *slog.Logger
	// Strangers must not be able to flood the log.
	complaints *rate.Limiter

	mu       sync.RWMutex
	admitted map[string]*admission // by node
}

// NewGate returns a Gate that must be given its Sessions before use.
func NewGate(cfg *config.Config, r *roots.Roots, verifier *accounts.Verifier, index *routes.Index, log *slog.Logger) (g *Gate, err error) {
	g = &Gate{
		accounts: verifier, tokens: join.NewTokenGate(r.Secrets, nil, log), index: index, log: log,
		complaints: rate.NewLimiter(1, 20), admitted: map[string]*admission{},
	}
	if cfg.AgentCAFile != "" {
		g.agentCA, err = certfile.OpenPool("agent-ca-file", cfg.AgentCAFile, log)
	}
	return g, err
}

// Guard names the sessions that the Gate admits to. They cannot be made before it.
func (g *Gate) Guard(sessions Sessions) { g.sessions = sessions }

// Node is a tunnel.Authenticator.
func (g *Gate) Node(r *http.Request) (string, error) {
	claim, err := attach.ReadClaim(r.Header)
	var s admission
	if err == nil {
		s, err = g.prove(r, claim.Node)
	}
	if err == nil {
		s.allow = claim.Allow
		// A bulk connection may be an older agent's, and says nothing new.
		err = g.admit(claim.Node, s, websocket.IsWebSocketUpgrade(r))
	}
	if err != nil {
		if g.complaints.Allow() {
			g.log.Warn("Refused an agent", "node", plaintext.Line(claim.Node, 253), "from", r.RemoteAddr, "cause", plaintext.Line(err.Error(), 600))
		}
		return "", err
	}
	return claim.Node, nil
}

func (g *Gate) prove(r *http.Request, node string) (s admission, err error) {
	authorization := r.Header.Get("Authorization")
	bearer, isBearer := strings.CutPrefix(authorization, "Bearer ")
	var proved string
	switch {
	case r.TLS != nil && len(r.TLS.PeerCertificates) > 0 && (g.agentCA != nil || authorization == ""):
		s.proof = byCertificate
		proved, err = g.certified(r.TLS.PeerCertificates)
	case isBearer:
		s.proof = byAccount
		s.holder, err = g.holder(r.Context(), bearer)
		proved = s.holder.Node
	default:
		return admission{proof: byJoinToken}, g.tokens.Check(r)
	}
	if err == nil && proved != node {
		err = fmt.Errorf("the %s is bound to node %.253s, so it cannot open a session as %s; set node-name to the node that the agent runs on", s.proof, proved, node)
	}
	return s, err
}

// certified takes only the form of a kubelet's certificate, so that the cluster's
// own CA may serve, although it also signs for users of any name.
func (g *Gate) certified(chain []*x509.Certificate) (node string, err error) {
	if g.agentCA == nil {
		return "", errors.New("this server takes no certificates; set agent-ca-file on it, or give the agent a token")
	}
	leaf := chain[0]
	if err := attach.Verify(chain, x509.VerifyOptions{Roots: g.agentCA.Get(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}); err != nil {
		return "", fmt.Errorf("the agent's certificate is not valid under agent-ca-file: %w", err)
	}
	node, named := strings.CutPrefix(leaf.Subject.CommonName, "system:node:")
	if !named || !attach.OfNode(leaf) {
		return "", fmt.Errorf("the agent's certificate is for %.100q, not for a node; its subject must be O=system:nodes, CN=system:node:NAME", leaf.Subject)
	}
	return node, nil
}

func (g *Gate) holder(ctx context.Context, bearer string) (accounts.Holder, error) {
	holder, reviewed, err := g.accounts.Verify(ctx, bearer)
	if err == nil && !reviewed && g.gone(holder) {
		err = errors.New("the API server reviews no tokens now, and the pod or Node that this one is bound to is not in the last index")
	}
	return holder, err
}

// gone reports whether the index lacks the object that a token ends with.
func (g *Gate) gone(h accounts.Holder) bool {
	if !g.synced.Load() {
		return false
	}
	if h.Pod.Name == "" {
		node := g.index.Node(h.Node)
		return node == nil || h.NodeUID != "" && node.UID != h.NodeUID
	}
	pod := g.index.Pod(h.Pod.Namespace, h.Pod.Name)
	return pod == nil || pod.UID != h.Pod.UID
}

func (g *Gate) report(context.Context) []health.Item {
	count := map[proof]int{}
	g.mu.RLock()
	for node, s := range g.admitted {
		if g.connected(node) {
			count[s.proof]++
		}
	}
	g.mu.RUnlock()
	items := []health.Item{{Name: "agents", Healthy: true, Detail: fmt.Sprintf("%d by %s, %d by %s, %d by %s",
		count[byAccount], byAccount, count[byCertificate], byCertificate, count[byJoinToken], byJoinToken)}}
	if g.agentCA != nil {
		items = append(items, g.agentCA.Health())
	}
	return items
}
