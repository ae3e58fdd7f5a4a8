// Package pull stands between containerd and the places that images come from. Stock containerd
// can neither rewrite a name nor keep a login for a mirror, so its hosts.toml files list this
// proxy once for each step of a pull, and it goes through the steps in its own way.
package pull

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/http/httpproxy"

	"github.com/postern-project/postern/host/images/internal/registries"
	"github.com/postern-project/postern/host/images/internal/share"
	"github.com/postern-project/postern/host/plaintext"
)

// secretHeader keeps the machine's other users and pods from pulling with the node's logins.
const secretHeader = "Postern-Secret"

const repositoryPattern = `[a-zA-Z0-9][\w.-]*(?:/[a-zA-Z0-9][\w.-]*)*`

var (
	pathPattern    = regexp.MustCompile(`^/([\w-]+)/v2/(` + repositoryPattern + `)/(manifests|blobs)/(\w[\w.:-]*)$`)
	repositoryName = regexp.MustCompile(`^` + repositoryPattern + `$`)
)

// Options say where images come from.
type Options struct {
	Plan
	// Peers and Downloads must be set if Plan.Shared is.
	Peers     *share.Client
	Downloads *share.Downloads
	WebProxy  httpproxy.Config
	// Bytes is from NewCounter.
	Bytes *prometheus.CounterVec
	Log   *slog.Logger
}

// NewCounter returns the metric of what a Proxy passes on.
func NewCounter() *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "postern_image_bytes_total", Help: "Image content that this node fetched, by where it came from.",
	}, []string{"source"})
}

// A Proxy answers containerd on loopback.
type Proxy struct {
	Options
	listener net.Listener
	secret   string
	upstream *upstream
}

// Listen returns a Proxy that has a port, but answers only once it is served.
func Listen(o Options) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return &Proxy{Options: o, listener: listener, secret: rand.Text(), upstream: newUpstream(o.WebProxy, o.Log)}, nil
}

func (p *Proxy) url() string { return "http://" + p.listener.Addr().String() }

// Serve answers until ctx ends.
func (p *Proxy) Serve(ctx context.Context) {
	server := &http.Server{
		Handler: http.MaxBytesHandler(http.HandlerFunc(p.serve), 64<<10), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute,
		ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	_ = server.Serve(p.listener)
}

// A request asks for a manifest or a blob.
type request struct {
	*http.Request
	registry, repository, kind, reference string
	// login is from the pod's imagePullSecrets or a credential provider.
	login registries.Login
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == tokenPath {
		serveToken(w, r)
		return
	}
	parts, registry := pathPattern.FindStringSubmatch(r.URL.Path), r.URL.Query().Get("ns")
	if parts == nil || !registries.IsHost(registry) || r.Method != http.MethodGet && r.Method != http.MethodHead {
		http.NotFound(w, r)
		return
	}
	steps := p.Steps(registry)
	at := slices.IndexFunc(steps, func(s Step) bool { return s.name == parts[1] })
	login, hasToken := readToken(r)
	var err error
	switch {
	case at < 0 && p.withoutDefault(registry):
		err = &failure{http.StatusForbidden, "no mirror has it, and disable-default-registry-endpoint forbids asking " + registry}
	case at < 0:
		err = errNotFound
	case subtle.ConstantTimeCompare([]byte(r.Header.Get(secretHeader)), []byte(p.secret)) != 1:
		err = &failure{http.StatusForbidden, "only this node's containerd may pull here"}
	case steps[at].Way == "" && !hasToken:
		p.challenge(w)
	default:
		err = p.fetch(w, request{r, registry, parts[2], parts[3], parts[4], login}, steps[at])
	}
	if err != nil {
		fail(w, err)
	}
}

func (p *Proxy) fetch(w http.ResponseWriter, r request, step Step) error {
	if p.Shared && r.kind == "blobs" {
		defer p.Downloads.Begin(digest.Digest(r.reference))()
	}
	if step.Way != "" {
		return p.fromPeers(w, r, step.Way)
	}
	response, err := p.upstream.get(r, step)
	if err == nil {
		p.pass(w, response, "registry")
	}
	return err
}

// pass cuts the connection if the body breaks off. containerd then asks for the rest.
func (p *Proxy) pass(w http.ResponseWriter, response *http.Response, source string) {
	defer response.Body.Close()
	share.CopyHeaders(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	// containerd waits longer for a body than for headers. A fault here shows again below.
	_ = http.NewResponseController(w).Flush()
	if _, err := io.Copy(counted{w, p.Bytes.WithLabelValues(source)}, response.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
}

type counted struct {
	io.Writer
	bytes prometheus.Counter
}

func (c counted) Write(p []byte) (int, error) {
	c.bytes.Add(float64(len(p)))
	return c.Writer.Write(p)
}

// A failure is why one step did not deliver.
type failure struct {
	status int
	cause  string
}

func (f *failure) Error() string { return f.cause }

// errNotFound sends containerd on to the next step, and is not what it reports if another step failed.
var errNotFound = &failure{http.StatusNotFound, "Not Found"}

// fail puts the cause in the status line. containerd asks with HEAD, so that is all that a pod's Events can show.
func fail(w http.ResponseWriter, err error) {
	status := http.StatusBadGateway
	if f, ok := errors.AsType[*failure](err); ok {
		status = f.status
	}
	conn, _, hijackErr := http.NewResponseController(w).Hijack()
	if hijackErr != nil {
		w.WriteHeader(status)
		return
	}
	defer conn.Close()
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 %d %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n", status, plaintext.Line(err.Error(), 500))
}
