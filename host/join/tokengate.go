//go:build !tunnelonly

package join

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/join/internal/guesses"
	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/token"
)

var errWrongToken = refuse(http.StatusUnauthorized, "the token is wrong; copy it from server/agent-token (to join a server: server/token) in a server's data directory")

// TokenGate checks join tokens, and slows down those who guess.
type TokenGate struct {
	secrets SecretSource
	tokens  *Tokens // nil on a server with no datastore
	log     *slog.Logger
	guesses guesses.Limiter
	// Strangers must not be able to flood the log.
	complaints *rate.Limiter
}

// A SecretSource knows the server token and the agent token, which may change.
type SecretSource interface{ Secrets() token.Secrets }

type fixedSecrets token.Secrets

func (s fixedSecrets) Secrets() token.Secrets { return token.Secrets(s) }

// Follow replaces the two secrets with whatever source holds at each request. Call it before the first.
func (g *TokenGate) Follow(source SecretSource) { g.secrets = source }

// NewTokenGate returns a TokenGate that takes the two secrets, and the expiring tokens unless they are nil.
func NewTokenGate(secrets token.Secrets, tokens *Tokens, log *slog.Logger) *TokenGate {
	return &TokenGate{secrets: fixedSecrets(secrets), tokens: tokens, log: log, complaints: rate.NewLimiter(1, 20)}
}

// Check returns nil if the request's basic auth holds a token that joins agents.
func (g *TokenGate) Check(r *http.Request) error {
	_, err := g.token(r)
	return err
}

// CARoute is where Learn fetches ca.
func (g *TokenGate) CARoute(ca []byte) supervisor.Route {
	return supervisor.Route{Pattern: "GET " + CAPath, Handler: g.handle(func(w http.ResponseWriter, r *http.Request) error {
		return g.serveCA(w, r, ca)
	})}
}

// serveCA gives anyone the public CA certificate, and vouches for it to those who
// prove a token first. Vouching to strangers would let them guess tokens offline.
func (g *TokenGate) serveCA(w http.ResponseWriter, r *http.Request, ca []byte) error {
	if given := r.Header.Get(proofHeader); given != "" {
		binding, err := proof.Binding(r.TLS)
		if err != nil {
			return refuse(http.StatusBadRequest, "a short token needs TLS 1.3: %v", err)
		}
		by, err := g.match(r, func(known string) bool { return token.Equal(given, proof.Of(known, "node", binding, nil)) })
		if err != nil {
			return err
		}
		w.Header().Set(proofHeader, proof.Of(by.passwordHash, "server", binding, ca))
	}
	w.Header().Set("Content-Type", "application/x-pem-file")
	_, _ = w.Write(ca)
	return nil
}

// token checks the token in the request's basic auth.
func (g *TokenGate) token(r *http.Request) (credential, error) {
	_, password, _ := r.BasicAuth()
	if password == "" {
		return credential{}, refuse(http.StatusUnauthorized, "the request has no token; set token or token-file")
	}
	given := proof.Hash(password)
	return g.match(r, func(known string) bool { return token.Equal(given, known) })
}

// match finds the token whose hash fits.
func (g *TokenGate) match(r *http.Request, fits func(passwordHash string) bool) (credential, error) {
	// A strong token passes the limit on guesses: many nodes may share an address, and a few wrong ones would shut the rest out.
	if by, ok := g.secret(fits, token.StrongPassword); ok {
		return by, nil
	}
	if g.tokens != nil && slices.ContainsFunc(g.tokens.stored.Values(), func(t storedToken) bool { return fits(t.hash()) }) {
		return g.stored(r.Context(), fits)
	}
	settle, allowed := g.guesses.Begin(r.Context(), r.RemoteAddr)
	if !allowed {
		return credential{}, refuse(http.StatusTooManyRequests, "too many wrong tokens came from this address; try again in a few seconds")
	}
	by, ok := g.secret(fits, 1)
	// What etcd answers below does not count: a guess is only worth something against a weak secret.
	if settle(!ok); ok {
		return by, nil
	}
	return g.stored(r.Context(), fits)
}

// secret tries those of the two configured tokens that have at least minLength bytes.
func (g *TokenGate) secret(fits func(passwordHash string) bool, minLength int) (credential, bool) {
	secrets := g.secrets.Secrets()
	for _, password := range []string{secrets.Server, secrets.Agent} {
		if known := proof.Hash(password); len(password) >= minLength && fits(known) {
			if password == secrets.Server {
				return credential{serverToken: true, tokenID: admit.ServerToken, passwordHash: known}, true
			}
			return credential{tokenID: admit.AgentToken, passwordHash: known}, true
		}
	}
	return credential{}, false
}

// stored asks etcd itself, since the copy may lag behind a token's creation or deletion.
func (g *TokenGate) stored(ctx context.Context, fits func(passwordHash string) bool) (credential, error) {
	if g.tokens == nil {
		return credential{}, errWrongToken
	}
	stored, _, err := g.tokens.stored.FetchAll(ctx)
	if err != nil {
		return credential{}, err
	}
	for _, entry := range stored {
		switch t := entry.Value; {
		case !fits(t.hash()):
		case t.Expired(time.Now()):
			return credential{}, refuse(http.StatusUnauthorized, "the token expired at %s; make a new one on a server with: postern token create", t.Expires.Format(time.RFC3339))
		default:
			return credential{tokenID: t.ID, passwordHash: t.hash()}, nil
		}
	}
	return credential{}, errWrongToken
}

// handle answers a handler's error with its status and its message.
func (g *TokenGate) handle(serve func(http.ResponseWriter, *http.Request) error) http.Handler {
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
