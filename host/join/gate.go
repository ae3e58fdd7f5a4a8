package join

import (
	"context"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// credential is what a request has proved.
type credential struct {
	serverToken  bool
	passwordHash string // of the token; empty for a certificate
	nodeID       string // of the certificate; empty for a token
}

// Gate says who a request to the supervisor comes from.
type Gate struct {
	agentCA  *pki.CA
	secrets  token.Secrets
	registry *Registry
	tokens   *Tokens
	log      *slog.Logger
	guesses  guesses
	// Strangers must not be able to flood the log.
	complaints *rate.Limiter
}

// NewGate returns a Gate that takes the cluster's certificates and tokens.
func NewGate(authorities *pki.Authorities, secrets token.Secrets, registry *Registry, tokens *Tokens, log *slog.Logger) *Gate {
	return &Gate{
		agentCA: authorities.Agent, secrets: secrets, registry: registry, tokens: tokens, log: log,
		complaints: rate.NewLimiter(1, 20),
	}
}

// Node returns the name of the node whose certificate the request came with.
func (g *Gate) Node(r *http.Request) (string, error) {
	cert, err := g.certificate(r)
	if err != nil {
		return "", err
	}
	return cert.Subject.CommonName, nil
}

func (g *Gate) certificate(r *http.Request) (*x509.Certificate, error) {
	if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
		return nil, refuse(http.StatusUnauthorized, "the request has no node certificate; a node gets one when it joins with a token")
	}
	cert := r.TLS.PeerCertificates[0]
	if err := g.agentCA.Verify(cert, x509.ExtKeyUsageClientAuth); err != nil {
		return nil, refuse(http.StatusUnauthorized, "the certificate is not a valid node certificate of this cluster (%v); join again with a token", err)
	}
	held, err := g.registry.holds(r.Context(), cert.Subject.CommonName, cert.Subject.SerialNumber)
	if err != nil {
		return nil, asRefusal(err)
	}
	if !held {
		return nil, refuse(http.StatusUnauthorized, "node %s was deleted, and its certificate with it; it must join by token again", cert.Subject.CommonName)
	}
	return cert, nil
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

func (g *Gate) token(r *http.Request) (credential, error) {
	_, password, _ := r.BasicAuth()
	if password == "" {
		return credential{}, refuse(http.StatusUnauthorized, "the request has no token; set token or token-file")
	}
	given := hash(password)
	return g.match(r, func(known string) bool { return token.Equal(given, known) })
}

// match finds the token whose hash fits.
func (g *Gate) match(r *http.Request, fits func(passwordHash string) bool) (credential, error) {
	settle, allowed := g.guesses.begin(r.Context(), r.RemoteAddr)
	if !allowed {
		return credential{}, refuse(http.StatusTooManyRequests, "too many wrong tokens came from this address; try again in a few seconds")
	}
	by, err := g.find(r.Context(), fits)
	settle(err != nil)
	return by, err
}

func (g *Gate) find(ctx context.Context, fits func(passwordHash string) bool) (credential, error) {
	for _, password := range []string{g.secrets.Server, g.secrets.Agent} {
		if known := hash(password); password != "" && fits(known) {
			return credential{serverToken: password == g.secrets.Server, passwordHash: known}, nil
		}
	}
	stored, _, err := g.tokens.stored.FetchAll(ctx)
	if err != nil {
		return credential{}, err
	}
	for _, entry := range stored {
		switch t := entry.Value; {
		case !fits(t.Hash):
		case t.Expired(time.Now()):
			return credential{}, refuse(http.StatusUnauthorized, "the token expired at %s; make a new one on a server with: postern token create", t.Expires.Format(time.RFC3339))
		default:
			return credential{passwordHash: t.Hash}, nil
		}
	}
	return credential{}, refuse(http.StatusUnauthorized, "the token is wrong; copy it from server/agent-token (to join a server: server/token) in a server's data directory")
}

// handle answers a handler's error with its status and its message.
func (g *Gate) handle(serve func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		err := serve(w, r)
		if err == nil {
			return
		}
		refusal := asRefusal(err)
		if g.complaints.Allow() {
			g.log.Warn(fmt.Sprintf("Refused a request to %s", r.Pattern), "from", r.RemoteAddr, "cause", refusal.Message)
		}
		http.Error(w, refusal.Message, refusal.Status)
	})
}
