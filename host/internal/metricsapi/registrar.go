package metricsapi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/dynamic"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/plaintext"
)

const (
	checkEvery  = 2 * time.Second
	callTimeout = 15 * time.Second
	// unavailableFor is how long the APIService may fail before it is withdrawn. The API server checks it at least every 30 s.
	unavailableFor = 35 * time.Second
	// It then stays away for a time that doubles between these.
	minAbsence, maxAbsence = time.Minute, time.Hour
)

var (
	errDisabled  = errors.New("disable has metrics-server")
	errOwnEgress = errors.New("kube-apiserver-arg has an egress-selector-config-file, so the API server may not reach it")
)

// registrar keeps the APIService for as long as every live server can answer for it. Its
// state is one for the cluster, so a single server that cannot would make it fail on all.
type registrar struct {
	objects objects
	servers Servers
	reports *rollout.Servers
	topic   rollout.Topic
	off     error // why this server does not serve it
	log     *slog.Logger
	changed chan struct{}

	mu      sync.Mutex  // guards the rest
	seen    *apiService // nil if there is none
	problem error       // known only to the leader
}

func newRegistrar(cfg *config.Config, apiServer APIServer, client *dynamic.DynamicClient, servers Servers, reports *rollout.Servers, log *slog.Logger) *registrar {
	r := &registrar{
		objects: objects{apiServices: client.Resource(apiServices), byEndpoint: apiServer.DialsEndpoints},
		servers: servers, reports: reports, topic: "the metrics API", log: log,
		changed: make(chan struct{}, 1),
	}
	if apiServer.DialsEndpoints {
		r.topic += " with enable-aggregator-routing"
	}
	switch {
	case slices.Contains(cfg.Disable, "metrics-server"):
		r.off = errDisabled
	case apiServer.OwnEgress:
		r.off = errOwnEgress
	default:
		reports.Report(r.topic, 0, nil)
	}
	return r
}

func (*registrar) Name() string { return "metrics-api" }

func (r *registrar) Register(registry *controllers.Registry) error {
	r.objects.client = registry.Client()
	see := func(s *apiService) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.seen = s
		background.Wake(r.changed)
	}
	return errors.Join(
		controllers.Watch(registry, controllers.Where(r.objects.apiServices, "metadata.name", apiServiceName), apiServiceOf,
			controllers.Handler[*apiService]{Set: see, Delete: func(*apiService) { see(nil) }}),
		registry.Lead(r.lead))
}

func (r *registrar) state() (*apiService, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.seen, r.problem
}

func (r *registrar) setProblem(problem error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if problem != nil && r.problem == nil {
		r.log.Warn("Cannot offer the metrics API; trying again", "error", problem)
	}
	r.problem = problem
}

// A term is what one leader remembers.
type term struct {
	unavailableSince time.Time // zero unless our APIService fails
	absence          time.Duration
	absentUntil      time.Time
	withdrawn        error // why, until it is available again
	cleaned          bool
}

func (r *registrar) lead(ctx context.Context) {
	defer r.setProblem(nil)
	var t term
	ticks := time.NewTicker(checkEvery)
	defer ticks.Stop()
	for succeeded := time.Now(); ctx.Err() == nil; {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		err := r.reconcile(attempt, &t)
		cancel()
		if err == nil {
			succeeded = time.Now()
			r.setProblem(t.withdrawn)
		} else if ctx.Err() == nil && time.Since(succeeded) > time.Minute {
			r.setProblem(err)
		}
		select {
		case <-r.changed:
		case <-ticks.C:
		case <-ctx.Done():
		}
	}
}

// obstacle says why the API should not be registered, if so.
func (r *registrar) obstacle(ctx context.Context) (obstacle, err error) {
	if r.off != nil {
		return r.off, nil
	}
	others := slices.DeleteFunc(r.servers.Live(), func(name string) bool { return name == r.servers.Self() })
	lacking, err := r.reports.Lacking(ctx, r.topic, others)
	if err != nil || len(lacking) == 0 {
		return nil, err
	}
	return fmt.Errorf("server %s is too old for it, has it off, or differs in enable-aggregator-routing", lacking[0]), nil
}

func (r *registrar) reconcile(ctx context.Context, t *term) error {
	seen, _ := r.state()
	if seen != nil && !seen.ours() {
		if *t = (term{}); seen.labelled {
			return r.objects.handOver(ctx)
		}
		return nil
	}
	obstacle, err := r.obstacle(ctx)
	if err != nil {
		return err
	}
	if seen == nil || obstacle != nil {
		t.unavailableSince = time.Time{}
	}
	switch {
	case obstacle != nil && seen != nil:
		if err = r.objects.unregister(ctx, seen); err == nil {
			r.log.Info("The metrics API is off", "reason", obstacle)
		}
	case r.off != nil && !t.cleaned:
		err = r.objects.deleteTheRest(ctx)
		t.cleaned = err == nil
	case obstacle != nil, time.Now().Before(t.absentUntil):
	case seen == nil:
		err = r.objects.register(ctx)
	case seen.unavailable == "":
		*t = term{}
	case t.unavailableSince.IsZero():
		t.unavailableSince = time.Now()
	case time.Since(t.unavailableSince) < unavailableFor:
		err = r.objects.ensureService(ctx)
	default:
		if err = r.objects.unregister(ctx, seen); err == nil {
			t.absence = min(max(2*t.absence, minAbsence), maxAbsence)
			t.absentUntil = time.Now().Add(t.absence)
			t.withdrawn = fmt.Errorf("withdrawn for %s, so that discovery works, since the API server could not use it (%s); "+
				"see its log, or disable metrics-server", t.absence, seen.unavailable)
		}
	}
	return err
}

// report is given the nodes that could not be read, which are no fault of this server.
func (r *registrar) report(ctx context.Context, failures map[string]error) []health.Item {
	item := health.Item{Name: "metrics API", Healthy: true}
	switch seen, problem := r.state(); {
	case seen != nil && !seen.ours():
		item.Detail = "left to the Service " + seen.backend
	case errors.Is(r.off, errDisabled):
		return nil
	case problem != nil:
		item.Healthy, item.Detail = false, plaintext.Line(problem.Error(), 2*maxCause)
	case seen == nil:
		item.Detail = "not registered yet"
		if obstacle, _ := r.obstacle(ctx); obstacle != nil {
			item.Detail = "off: " + obstacle.Error()
		}
	case seen.unavailable != "":
		item.Detail = "not available yet: " + plaintext.Line(seen.unavailable, maxCause)
	case len(failures) > 0:
		first := slices.Min(slices.Collect(maps.Keys(failures)))
		item.Detail = fmt.Sprintf("serving; nodes that cannot be read: %d, such as %s: %s", len(failures), first, plaintext.Line(failures[first].Error(), maxCause))
	default:
		item.Detail = "serving"
	}
	return []health.Item{item}
}
