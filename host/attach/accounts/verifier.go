// Package accounts says which node a projected service-account token is bound to.
//
// The API server has the last word, by TokenReview. Only when it gives no answer
// do the cached signing keys decide, since it may need the tunnel to give one.
package accounts

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/fx"
	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	reviewTimeout = 3 * time.Second
	// rememberFor covers an agent's search for its servers, and a burst of bulk connections.
	rememberFor   = 10 * time.Second
	maxRemembered = 20000
	nodeNameKey   = "authentication.kubernetes.io/node-name"
)

// Module provides the *Verifier, and keeps its keys fresh.
var Module = fx.Module("accounts", fx.Provide(
	func(lc fx.Lifecycle, cfg *config.Config, dir datadir.Dir, client kubernetes.Interface, log *slog.Logger) *Verifier {
		v := New(cfg, dir, client, log)
		startup.Add(lc, startup.Step{Name: "service-account keys", Gives: startup.HandlersReady}).Append(background.Hook(v.Run))
		return v
	},
	func(v *Verifier) health.Out {
		return health.Out{Check: health.Check{Name: "service-accounts", Report: v.report}}
	},
))

// Verifier checks the tokens of one service account.
type Verifier struct {
	user, audience string
	client         kubernetes.Interface
	keys           *keyring
	log            *slog.Logger
	// strangers paces the reviews of tokens that no known key signed, which anyone can make.
	strangers *rate.Limiter
	complain  rate.Sometimes

	mu       sync.Mutex // guards verdicts
	verdicts map[[sha256.Size]byte]verdict
}

type verdict struct {
	reviewed bool
	refusal  error
	at       time.Time
}

// New returns a Verifier with the keys that dir holds from an earlier run.
func New(cfg *config.Config, dir datadir.Dir, client kubernetes.Interface, log *slog.Logger) *Verifier {
	return &Verifier{
		user:     "system:serviceaccount:" + strings.Replace(cfg.AgentServiceAccount, "/", ":", 1),
		audience: cfg.AgentAudience, client: client, log: log,
		keys: newKeyring(dir.Path("server", "signing-keys.json"), func(ctx context.Context) ([]byte, error) {
			return client.CoreV1().RESTClient().Get().AbsPath(keysPath).SetHeader("Accept", "application/jwk-set+json").DoRaw(ctx)
		}),
		strangers: rate.NewLimiter(10, 50),
		complain:  rate.Sometimes{Interval: time.Minute},
		verdicts:  map[[sha256.Size]byte]verdict{},
	}
}

// Run fetches the signing keys until ctx ends.
func (v *Verifier) Run(ctx context.Context) { v.keys.run(ctx) }

// Verify returns a token's holder. Unless reviewed, nobody has checked that the
// holder still exists. An error that is no fault of the token wraps tunnel.ErrTryLater.
func (v *Verifier) Verify(ctx context.Context, text string) (holder Holder, reviewed bool, err error) {
	token, claims, err := parse(text)
	if err == nil {
		err = claims.check(v.user, v.audience, time.Now())
	}
	if err != nil {
		return Holder{}, false, err
	}
	id := sha256.Sum256([]byte(text))
	found, ok := v.recall(id)
	if !ok {
		if found, err = v.judge(ctx, text, claims.Kubernetes.Node.Name, v.keys.signed(token)); err != nil {
			return Holder{}, false, fmt.Errorf("%w; %w", err, tunnel.ErrTryLater)
		}
		v.remember(id, found)
	}
	if found.refusal != nil {
		return Holder{}, false, found.refusal
	}
	return claims.holder(), found.reviewed, nil
}

// judge fails if it can reach no verdict.
func (v *Verifier) judge(ctx context.Context, text, node string, signed bool) (verdict, error) {
	if !signed && !v.strangers.Allow() {
		return verdict{}, errors.New("too many tokens that no known key signed are being tried")
	}
	limited, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	review, err := v.client.AuthenticationV1().TokenReviews().Create(limited, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: text, Audiences: []string{v.audience}},
	}, metav1.CreateOptions{})
	switch {
	case err == nil:
		refusal := v.refusal(review.Status, node)
		if refusal == nil && !signed {
			v.keys.doubt()
		}
		return verdict{reviewed: true, refusal: refusal}, nil
	case ctx.Err() != nil:
		// A client that hangs up must not pass for an outage.
		return verdict{}, ctx.Err()
	case apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err):
		v.complain.Do(func() { v.log.Error("Cannot review agents' tokens; apply configs/attached/rbac.yaml", "error", err) })
		return verdict{}, errors.New("this server may not create TokenReviews: apply configs/attached/rbac.yaml")
	case !signed:
		return verdict{}, errors.New("the API server reviews no tokens now, and no cached key signed this one")
	}
	v.complain.Do(func() {
		v.log.Warn("The API server reviews no tokens; checking them by its cached signing keys", "error", err)
	})
	return verdict{}, nil
}

func (v *Verifier) refusal(status authenticationv1.TokenReviewStatus, node string) error {
	switch {
	case !status.Authenticated:
		return fmt.Errorf("the API server does not accept the token (%.200s); its pod may be gone, or it is another cluster's", status.Error)
	case status.User.Username != v.user || !slices.Contains(status.Audiences, v.audience) || !slices.Equal(status.User.Extra[nodeNameKey], []string{node}):
		return errors.New("the API server does not confirm the token's account, audience and node")
	}
	return nil
}

func (v *Verifier) recall(id [sha256.Size]byte) (verdict, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	found := v.verdicts[id]
	return found, time.Since(found.at) < rememberFor
}

func (v *Verifier) remember(id [sha256.Size]byte, found verdict) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(v.verdicts) >= maxRemembered {
		maps.DeleteFunc(v.verdicts, func(_ [sha256.Size]byte, old verdict) bool { return time.Since(old.at) >= rememberFor })
	}
	if len(v.verdicts) < maxRemembered {
		found.at = time.Now()
		v.verdicts[id] = found
	}
}

func (v *Verifier) report(context.Context) []health.Item {
	keys, fault := v.keys.state()
	item := health.Item{Name: "signing-keys", Healthy: len(keys) > 0, Detail: fmt.Sprintf("%d cached", len(keys))}
	if !item.Healthy {
		item.Detail = fmt.Sprintf("none, so service-account tokens admit no agent while the API server is down: %v; check that this server may get %s", fault, keysPath)
	}
	return []health.Item{item}
}
