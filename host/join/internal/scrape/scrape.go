// Package scrape serves Postern's metrics on the supervisor port, to those who may get the API server's.
package scrape

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/metrics"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

const (
	path          = "/metrics"
	reviewTimeout = 10 * time.Second
	// reviewsPerSecond keeps strangers from using up the API client that the controllers share.
	reviewsPerSecond = 10
)

// Module adds the route if supervisor-metrics is set.
var Module = fx.Module("scrape", fx.Provide(routes))

func routes(cfg *config.Config, gatherer prometheus.Gatherer, authorities *pki.Authorities, client kubernetes.Interface, log *slog.Logger) supervisor.Outs {
	if !cfg.SupervisorMetrics {
		return supervisor.Outs{}
	}
	if cfg.SupervisorPort == cfg.HTTPSListenPort {
		log.Info("The API server shares the supervisor's port, so a scrape of Postern's metrics must ask for this TLS server name", "name", supervisor.ServerName)
	}
	g := &gate{
		authorities: authorities, client: client, log: log, next: metrics.Handler(gatherer, nil, false),
		tokens: rate.NewLimiter(reviewsPerSecond, reviewsPerSecond), users: rate.NewLimiter(reviewsPerSecond, reviewsPerSecond),
	}
	return supervisor.Outs{Routes: []supervisor.Route{{Pattern: "GET " + path, Handler: g}}}
}

type gate struct {
	authorities   *pki.Authorities
	client        kubernetes.Interface
	tokens, users *rate.Limiter // apart, so that wrong tokens shut out no certificate
	next          http.Handler
	log           *slog.Logger
}

var (
	errUnknown   = errors.New("give a client certificate or a bearer token of this cluster")
	errForbidden = errors.New("this user may not get " + path + "; grant it that nonResourceURL")
	errBusy      = fmt.Errorf("more than %d scrapes a second", reviewsPerSecond)
	statusOf     = map[error]int{errUnknown: http.StatusUnauthorized, errForbidden: http.StatusForbidden, errBusy: http.StatusTooManyRequests}
)

func (g *gate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
	defer cancel()
	user, err := g.authenticate(ctx, r)
	if err == nil {
		err = g.authorize(ctx, user)
	}
	if err == nil {
		g.next.ServeHTTP(w, r)
		return
	}
	for refusal, status := range statusOf {
		if errors.Is(err, refusal) {
			http.Error(w, refusal.Error(), status)
			return
		}
	}
	g.log.Debug("Cannot check who asks for metrics", "error", err)
	http.Error(w, "the API server cannot check this request; metrics-address answers without it", http.StatusServiceUnavailable)
}

func (g *gate) authenticate(ctx context.Context, r *http.Request) (none authenticationv1.UserInfo, _ error) {
	if certs := r.TLS.PeerCertificates; len(certs) > 0 && g.authorities.Client.Verify(certs[0], x509.ExtKeyUsageClientAuth) == nil {
		return authenticationv1.UserInfo{
			Username: certs[0].Subject.CommonName, Groups: append([]string{"system:authenticated"}, certs[0].Subject.Organization...),
			// A revocation goes by this.
			Extra: map[string]authenticationv1.ExtraValue{"authentication.kubernetes.io/credential-id": {fmt.Sprintf("X509SHA256=%x", sha256.Sum256(certs[0].Raw))}},
		}, nil
	}
	token, given := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !given {
		return none, errUnknown
	}
	if !g.tokens.Allow() {
		return none, errBusy
	}
	review, err := g.client.AuthenticationV1().TokenReviews().Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	if err != nil {
		return none, err
	}
	if !review.Status.Authenticated {
		return none, errUnknown
	}
	return review.Status.User, nil
}

func (g *gate) authorize(ctx context.Context, user authenticationv1.UserInfo) error {
	if !g.users.Allow() {
		return errBusy
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		NonResourceAttributes: &authorizationv1.NonResourceAttributes{Verb: "get", Path: path},
	}
	for name, values := range user.Extra {
		spec.Extra[name] = authorizationv1.ExtraValue(values)
	}
	review, err := g.client.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	if err == nil && !review.Status.Allowed {
		return errForbidden
	}
	return err
}
