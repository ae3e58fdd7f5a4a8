package pull

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/http/httpproxy"
	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/errcode"

	"github.com/postern-project/postern/host/images/internal/registries"
	"github.com/postern-project/postern/host/plaintext"
)

const (
	connectTimeout = 10 * time.Second
	answerTimeout  = 30 * time.Second
	// silentFor is how long a host that took no connection is not tried again, or each layer would wait for it.
	silentFor = 30 * time.Second
	// faultShown is how long a mirror's fault stays in postern status if no pull tries it again.
	faultShown = 10 * time.Minute
	// maxRemembered bounds the hosts and logins that tokens and faults are kept for.
	maxRemembered = 256
)

// upstream makes the requests to registries.
type upstream struct {
	proxy func(*url.URL) (*url.URL, error)
	log   *slog.Logger

	mu         sync.Mutex
	transports map[*tls.Config]*http.Transport
	clients    map[session]*auth.Client
	faults     map[string]fault // by host
}

// A session has tokens of its own.
type session struct {
	host  string
	login registries.Login
}

type fault struct {
	*failure
	at             time.Time
	mirror, silent bool
}

func newUpstream(proxy httpproxy.Config, log *slog.Logger) *upstream {
	return &upstream{
		proxy: proxy.ProxyFunc(), log: log,
		transports: map[*tls.Config]*http.Transport{}, clients: map[session]*auth.Client{}, faults: map[string]fault{},
	}
}

// get returns a 2xx answer, or a *failure.
func (u *upstream) get(r request, step Step) (*http.Response, error) {
	host, repository := step.URL.Host, step.Repository(r.repository)
	u.mu.Lock()
	last := u.faults[host]
	u.mu.Unlock()
	if last.silent && time.Since(last.at) < silentFor {
		return nil, last.failure
	}
	if !repositoryName.MatchString(repository) {
		return nil, &failure{http.StatusBadGateway, fmt.Sprintf("a rewrite in private-registry turns %s into %q, which is no repository's name", r.repository, repository)}
	}
	target := step.URL.JoinPath(repository, r.kind, r.reference)
	if step.Mirror && host != r.registry {
		target.RawQuery = url.Values{"ns": {r.registry}}.Encode()
	}
	var response *http.Response
	var err error
	for _, login := range logins(r, step) {
		if response, err = u.send(r, target, step.TLS, login); !denied(err) {
			break
		}
	}
	if r.Context().Err() != nil && err != nil {
		return nil, err
	}
	return response, u.note(r, step, err)
}

// logins puts the node's login for a mirror before the pod's, which is meant for the registry in the image's name.
func logins(r request, step Step) []registries.Login {
	var none registries.Login
	switch {
	case r.login == none:
		return []registries.Login{step.Login}
	case step.Mirror && step.Login != none:
		return []registries.Login{step.Login, r.login}
	}
	return []registries.Login{r.login, step.Login}
}

func (u *upstream) send(r request, target *url.URL, settings *tls.Config, login registries.Login) (*http.Response, error) {
	out, err := http.NewRequestWithContext(r.Context(), r.Method, target.String(), nil)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{"Accept", "Range", "User-Agent"} {
		out.Header[name] = r.Header[name]
	}
	response, err := u.client(session{target.Host, login}, settings).Do(out)
	refusal, fromTokenServer := errors.AsType[*errcode.ErrorResponse](err)
	switch {
	case errors.Is(err, auth.ErrBasicCredentialNotFound):
		return nil, answered(http.StatusUnauthorized)
	case fromTokenServer && refusal.StatusCode != http.StatusNotFound:
		return nil, answered(refusal.StatusCode)
	case err == nil && response.StatusCode/100 != 2:
		_ = response.Body.Close()
		return nil, answered(response.StatusCode)
	}
	return response, err
}

// answered is a registry's status. Its own words are left out, since they may repeat a credential.
type answered int

func (a answered) Error() string {
	return fmt.Sprintf("it answered %d %s", int(a), http.StatusText(int(a)))
}

func denied(err error) bool {
	return errors.Is(err, answered(http.StatusUnauthorized)) || errors.Is(err, answered(http.StatusForbidden))
}

func (u *upstream) client(s session, settings *tls.Config) *auth.Client {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.transports[settings] == nil {
		u.transports[settings] = &http.Transport{
			Proxy:           func(r *http.Request) (*url.URL, error) { return u.proxy(r.URL) },
			DialContext:     (&net.Dialer{Timeout: connectTimeout}).DialContext,
			TLSClientConfig: settings, TLSHandshakeTimeout: connectTimeout, ResponseHeaderTimeout: answerTimeout,
			IdleConnTimeout: 30 * time.Second, MaxIdleConnsPerHost: 4, DisableCompression: true,
		}
	}
	if u.clients[s] == nil {
		if len(u.clients) >= maxRemembered {
			clear(u.clients)
		}
		u.clients[s] = &auth.Client{
			Client: &http.Client{Transport: u.transports[settings]}, Cache: auth.NewCache(),
			Credential: auth.StaticCredential(s.host, auth.Credential{Username: s.login.Username, Password: s.login.Password, RefreshToken: s.login.IdentityToken}),
		}
	}
	return u.clients[s]
}

// note remembers how a request ended, and returns nil or what to tell containerd.
func (u *upstream) note(r request, step Step, err error) error {
	host := step.URL.Host
	u.mu.Lock()
	defer u.mu.Unlock()
	if err == nil || errors.Is(err, answered(http.StatusNotFound)) {
		if delete(u.faults, host); err != nil {
			return errNotFound
		}
		return nil
	}
	f := fault{failure: explain(host, err), at: time.Now(), mirror: step.Mirror}
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		f.silent = cause.Op == "dial" && cause.Timeout()
	}
	if last, known := u.faults[host]; !known || last.cause != f.cause || time.Since(last.at) > time.Minute {
		u.log.Warn("Cannot pull from a registry", "image", r.registry+"/"+r.repository, "error", f.cause)
	}
	if len(u.faults) >= maxRemembered {
		clear(u.faults)
	}
	u.faults[host] = f
	return f.failure
}

func explain(host string, err error) *failure {
	// The URL of a redirect is often signed.
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err
	}
	status, cure := http.StatusBadGateway, ""
	if code, ok := errors.AsType[answered](err); ok && code >= http.StatusBadRequest {
		status = int(code)
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case denied(err):
		// At 401 containerd would try the same login five more times.
		status, cure = http.StatusForbidden, "; check the image's name, and this host's auth in private-registry or the pod's imagePullSecrets"
	case untrusted:
		cure = "; check this host's ca_file in private-registry"
	case errors.Is(err, http.ErrSchemeMismatch):
		cure = "; if it has no TLS, list it in private-registry as an endpoint with http://"
	}
	return &failure{status, host + ": " + plaintext.Line(err.Error(), 250) + cure}
}

// Faults says what went wrong with each mirror whose last request failed, lately.
func (p *Proxy) Faults() (causes []string) {
	u := p.upstream
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, host := range slices.Sorted(maps.Keys(u.faults)) {
		if f := u.faults[host]; f.mirror && time.Since(f.at) < faultShown {
			causes = append(causes, f.cause)
		}
	}
	return causes
}
