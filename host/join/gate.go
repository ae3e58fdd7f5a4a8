//go:build !tunnelonly

package join

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/token"
)

// credential is what a request has proved.
type credential struct {
	passwordHash string // of the token
	tokenID      string // empty for a certificate
	serverToken  bool
	nodeID       string // of the certificate; empty for a token
	oldCA        bool   // the certificate is from a CA that no longer signs
}

// Gate says who a request to the supervisor comes from.
type Gate struct {
	*TokenGate

	agentCA  *pki.CA
	registry *Registry
	// unnamed holds the nodes whose certificates are from a server that put no denylist.NodeGroup in them.
	unnamed *sync.Map
}

// NewGate returns a Gate that takes the cluster's certificates and tokens.
func NewGate(authorities *pki.Authorities, secrets token.Secrets, registry *Registry, expiring *Tokens, log *slog.Logger) *Gate {
	return &Gate{TokenGate: NewTokenGate(secrets, expiring, log), agentCA: authorities.Agent, registry: registry, unnamed: &sync.Map{}}
}

// Node returns the name of the node whose certificate the request came with.
func (g *Gate) Node(r *http.Request) (string, error) {
	node, err := g.certified(r)
	if err == nil && len(node.Organization) == 0 {
		if g.unnamed.Store(node.CommonName, nil); g.registry.nodes.Revoked.Len() > 0 {
			// The agent answers a 401 by renewing, which its certificate may still do.
			return "", refuse(http.StatusUnauthorized, "node %s must renew its certificates, which are of a kind that cannot be revoked", node.CommonName)
		}
	} else if err == nil {
		g.unnamed.Delete(node.CommonName)
	}
	return node.CommonName, err
}

// mustRenew returns the nodes whose kube-proxy is denied, once any node is revoked, until they renew.
func (g *Gate) mustRenew() (names []string) {
	for name := range g.unnamed.Range {
		names = append(names, name.(string))
	}
	return names
}

// certified returns the subject of a node's certificate: its name, and its record's ID as the serial number.
func (g *Gate) certified(r *http.Request) (none pkix.Name, _ error) {
	if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
		return none, refuse(http.StatusUnauthorized, "the request has no node certificate; a node gets one when it joins with a token")
	}
	cert := r.TLS.PeerCertificates[0]
	if err := g.agentCA.Verify(cert, x509.ExtKeyUsageClientAuth); err != nil {
		if now := time.Now(); now.Before(cert.NotBefore) && cert.CheckSignatureFrom(g.agentCA.Current().Cert) == nil {
			return none, refuse(http.StatusServiceUnavailable, "this server's clock says %s, which is before the node's certificate begins; set the servers' clocks", now.UTC().Format(time.RFC3339))
		}
		return none, refuse(http.StatusUnauthorized, "the certificate is not a valid node certificate of this cluster (%v); join again with a token", err)
	}
	held, err := g.registry.nodes.Holds(r.Context(), cert.Subject.CommonName, cert.Subject.SerialNumber)
	if err != nil {
		return none, asRefusal(err)
	}
	if !held && g.registry.nodes.Revoked.Cached(cert.Subject.CommonName).Exists() {
		return none, refuse(http.StatusUnauthorized, "node %s was revoked or deleted, and its certificate with it; it must join by token again", cert.Subject.CommonName)
	}
	if !held {
		return none, refuse(http.StatusUnauthorized, "node %s was deleted, and its certificate with it; it must join by token again", cert.Subject.CommonName)
	}
	supervisor.Authenticated(r, cert.Subject.CommonName)
	return cert.Subject, nil
}

// Servers passes on only the requests that carry the server token.
func (g *Gate) Servers(next http.Handler) http.Handler {
	return g.handle(func(w http.ResponseWriter, r *http.Request) error {
		by, err := g.token(r)
		if err != nil {
			return err
		}
		if !by.serverToken {
			return refuse(http.StatusForbidden, "this is an agent token, which cannot join a server; use the one in server/token on a server")
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

// asRefusal takes any other error for a fault of the datastore, which may pass.
func asRefusal(err error) *Refusal {
	var refusal *Refusal
	if errors.As(err, &refusal) {
		return refusal
	}
	if denied, ok := errors.AsType[*admit.Denied](err); ok {
		return (*Refusal)(denied)
	}
	return &Refusal{http.StatusServiceUnavailable, "the server cannot reach its datastore: " + err.Error()}
}
