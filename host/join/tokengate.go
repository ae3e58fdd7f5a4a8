package join

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/token"
)

var errWrongToken = refuse(http.StatusUnauthorized, "the token is wrong; copy it from server/agent-token (to join a server: server/token) in a server's data directory")

// TokenGate checks join tokens, and slows down those who guess.
type TokenGate struct {
	secrets token.Secrets
	tokens  *Tokens // nil on a server with no datastore
	log     *slog.Logger
	guesses guesses
	// Strangers must not be able to flood the log.
	complaints *rate.Limiter
}

// NewTokenGate returns a TokenGate that takes the two secrets, and the expiring tokens unless they are nil.
func NewTokenGate(secrets token.Secrets, tokens *Tokens, log *slog.Logger) *TokenGate {
	return &TokenGate{secrets: secrets, tokens: tokens, log: log, complaints: rate.NewLimiter(1, 20)}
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
		binding, err := r.TLS.ExportKeyingMaterial(bindingLabel, nil, bindingSize)
		if err != nil {
			return refuse(http.StatusBadRequest, "a short token needs TLS 1.3: %v", err)
		}
		by, err := g.match(r, func(known string) bool { return token.Equal(given, proof(known, "node", binding, nil)) })
		if err != nil {
			return err
		}
		w.Header().Set(proofHeader, proof(by.passwordHash, "server", binding, ca))
	}
	w.Header().Set("Content-Type", "application/x-pem-file")
	_, _ = w.Write(ca)
	return nil
}

func (g *TokenGate) token(r *http.Request) (credential, error) {
	_, password, _ := r.BasicAuth()
	if password == "" {
		return credential{}, refuse(http.StatusUnauthorized, "the request has no token; set token or token-file")
	}
	given := hash(password)
	return g.match(r, func(known string) bool { return token.Equal(given, known) })
}

// match finds the token whose hash fits.
func (g *TokenGate) match(r *http.Request, fits func(passwordHash string) bool) (credential, error) {
	settle, allowed := g.guesses.begin(r.Context(), r.RemoteAddr)
	if !allowed {
		return credential{}, refuse(http.StatusTooManyRequests, "too many wrong tokens came from this address; try again in a few seconds")
	}
	by, err := g.find(r.Context(), fits)
	settle(err != nil)
	return by, err
}

func (g *TokenGate) find(ctx context.Context, fits func(passwordHash string) bool) (credential, error) {
	for _, password := range []string{g.secrets.Server, g.secrets.Agent} {
		if known := hash(password); password != "" && fits(known) {
			return credential{serverToken: password == g.secrets.Server, passwordHash: known}, nil
		}
	}
	if g.tokens == nil {
		return credential{}, errWrongToken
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
