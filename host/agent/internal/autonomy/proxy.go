// Package autonomy keeps a node working while it cannot reach the API.
//
// A Proxy stands between the API and the kubelet and kube-proxy. Online it
// passes requests on and records the answers. Offline it answers reads from
// that record, holds watches open, and steers Services and cluster DNS to what
// runs on this node. Writes fail, and the programs repeat them later.
package autonomy

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/agent/internal/site"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// maxRequestBytes is above the API server's own limit.
const maxRequestBytes = 4 << 20

// A Proxy is a node's API, with or without a link.
type Proxy struct {
	node              string
	caFile, sinceFile string
	log               *slog.Logger
	store             *apicache.Store
	link              *link
	reads             reads
	sweeps            chan struct{}
	local             localView
	resolvers         []site.Resolver // guarded by local.mu

	// membership is nil while a server's supervisor refuses the node.
	membership atomic.Pointer[string]
	// unauthorized is set while the API server does.
	unauthorized atomic.Bool

	// Start sets the rest.
	settings offlineapi.Settings
	upstream *upstream
	started  atomic.Bool
	running  sync.WaitGroup
	stop     context.CancelFunc
}

// New returns a Proxy that keeps its files in dir. It reads none yet.
func New(node, dir string, log *slog.Logger) *Proxy {
	return &Proxy{
		node: node, log: log, caFile: filepath.Join(dir, "proxy.crt"), sinceFile: filepath.Join(dir, "offline-since"),
		store: apicache.New(filepath.Join(dir, "cache"), log), link: newLink(), sweeps: make(chan struct{}, 1),
		reads: reads{fresh: map[apicache.Key]bool{}, watches: map[apicache.Key]int{}},
	}
}

// Admitted is told of each set of certificates. What was kept under another membership is set aside.
func (p *Proxy) Admitted(membership string) {
	p.membership.Store(&membership)
	p.reopen()
	if p.started.Load() {
		// They would go on with the old certificates.
		p.upstream.dialer.CloseAll()
	}
}

func (p *Proxy) reopen() {
	if membership := p.membership.Load(); membership != nil && p.store.Open(*membership) {
		p.reads.expire("")
	}
}

// Refused erases the cache. Nothing more is kept until the node is admitted again.
func (p *Proxy) Refused(cause error) {
	p.membership.Store(nil)
	p.erase(cause)
}

func (p *Proxy) erase(cause error) {
	if p.store.Erase() {
		p.log.Warn("Erased the offline cache, since a server refuses this node", "cause", cause)
	}
}

// Start serves until Stop, and returns each program's way to the Proxy.
func (p *Proxy) Start(settings offlineapi.Settings) (map[apicache.Client]kubeapi.Access, error) {
	listener, err := listen(p.caFile)
	if err != nil {
		return nil, fmt.Errorf("cannot open the port of the offline cache: %w", err)
	}
	local := map[apicache.Client]kubeapi.Access{}
	for client, access := range settings.Upstream {
		access.Address, access.CAFile = listener.Addr().String(), p.caFile
		local[client] = access
	}
	own, err := kubernetes.NewForConfig(local[apicache.KubeProxy].RESTConfig())
	if err != nil {
		_ = listener.Close()
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	p.settings, p.upstream, p.stop = settings, newUpstream(settings.Upstream), stop
	p.started.Store(true)
	if settings.Services {
		p.serveDNS(ctx)
		p.followHeadless(ctx, own)
	}
	server := &http.Server{Handler: p, ReadHeaderTimeout: 10 * time.Second, ErrorLog: slog.NewLogLogger(p.log.Handler(), slog.LevelDebug)}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	p.running.Go(func() { _ = server.Serve(listener) })
	p.running.Go(func() { p.store.Run(ctx) })
	p.running.Go(func() { p.followLink(ctx) })
	return local, nil
}

// Stop returns once the cache is on disk.
func (p *Proxy) Stop() {
	if p.started.Load() {
		p.stop()
		p.running.Wait()
		p.upstream.dialer.CloseAll()
	}
}

// ServeHTTP implements http.Handler.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	client, err := p.identify(in)
	if err != nil {
		writeError(w, apierrors.NewUnauthorized(err.Error()))
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, in.Body, maxRequestBytes))
	if err != nil {
		writeError(w, apierrors.NewRequestEntityTooLargeError(err.Error()))
		return
	}
	if in.URL.Query().Get("sendInitialEvents") == "true" {
		// Clients then list, as they do with a server that lacks the feature.
		writeError(w, apierrors.NewBadRequest("sendInitialEvents is not served with node-autonomy; list, then watch"))
		return
	}
	r := newRequest(client, in.Method, *in.URL, in.Header, body)
	for in.Context().Err() == nil && !p.serve(in.Context(), w, r) {
	}
}

// serve reports false if it has written nothing and the phase has changed.
func (p *Proxy) serve(ctx context.Context, w http.ResponseWriter, r *request) (answered bool) {
	now := p.link.current()
	until := now.connected
	fromCache := now.phase == offline || now.phase == catchingUp && r.readsEndpoints()
	if fromCache || now.phase == starting {
		until = now.ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(until, cancel)()
	switch {
	case now.phase == starting:
		<-ctx.Done()
		return false
	case fromCache:
		p.answerOffline(ctx, w, r)
		return true
	}
	err := p.forward(ctx, w, r)
	if err == nil {
		return true
	}
	if ctx.Err() != nil {
		return false
	}
	select {
	case <-ctx.Done():
		return false
	case <-p.link.doubt():
		// A write may have arrived, so whether to repeat it is the client's decision.
		if r.method == http.MethodGet {
			w.Header().Set("Retry-After", "1")
		}
		writeError(w, apierrors.NewServiceUnavailable("the connection to the API server failed: "+err.Error()))
		return true
	}
}

// Report is the node's lines in postern status.
func (p *Proxy) Report(context.Context) []health.Item {
	now := p.link.current()
	link := health.Item{Name: "API", Healthy: now.phase != offline, Detail: map[phase]string{
		starting: "looking for a server", online: "online", catchingUp: "online, catching up",
		offline: fmt.Sprintf("offline since %s; pods run from the cache", now.since.UTC().Format(time.RFC3339)),
	}[now.phase]}
	detail, err := p.store.Describe()
	if err != nil {
		detail = err.Error()
	}
	return []health.Item{link, {Name: "cache", Healthy: err == nil, Detail: detail}}
}
