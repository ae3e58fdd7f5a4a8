package autonomy

import (
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/background"
)

const (
	// sweepDelay lets the kubelet drop its watches, and the Node authorizer learn that a pod has gone.
	sweepDelay = 10 * time.Second
	sweepEvery = time.Hour
)

func (p *Proxy) sweepSoon() { background.Wake(p.sweeps) }

// sweepWhile sweeps at once, after each pod that goes and every hour, until ctx ends.
func (p *Proxy) sweepWhile(ctx context.Context) {
	hourly := time.NewTicker(sweepEvery)
	defer hourly.Stop()
	for unused := false; background.Pause(ctx, sweepDelay); {
		// A server that is starting forbids what it will soon allow.
		if status, _ := p.statusOf(ctx, "/readyz"); status != http.StatusOK {
			continue
		}
		p.sweep(ctx, unused)
		select {
		case <-ctx.Done():
		case <-p.sweeps:
			unused = false
		case <-hourly.C:
			unused = true
		}
	}
}

// sweep removes what the node may no longer read, or has no use for. No watch would tell:
// the kubelet reads some objects once, and stops watching a Secret that it has not needed for minutes.
func (p *Proxy) sweep(ctx context.Context, unused bool) {
	p.store.RemoveSetAside()
	pods := apicache.All[*corev1.Pod](p.store, apicache.Kubelet)
	for _, key := range p.store.Keys() {
		switch {
		case p.reads.isWatched(key):
		case key.Token != "":
			token, ok := p.store.Get(key).(*authenticationv1.TokenRequest)
			if !ok || token.Spec.BoundObjectRef == nil || p.reads.anyFresh("pods") &&
				!slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pod.UID == token.Spec.BoundObjectRef.UID }) {
				p.store.Remove(key)
			}
		case key.Namespace != "" || key.Name != "":
			p.askAgain(ctx, key)
		// Another version of a program may have asked for it.
		case unused && !p.reads.isFresh(key):
			p.store.Remove(key)
		}
	}
}

// askAgain leaves it to the Node authorizer to know which pod needs what.
func (p *Proxy) askAgain(ctx context.Context, key apicache.Key) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	response, err := p.send(ctx, requestFor(key))
	if err != nil {
		return
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err == nil && response.StatusCode == http.StatusOK && !p.reads.isWatched(key) {
		p.record(key, body)
	}
}
