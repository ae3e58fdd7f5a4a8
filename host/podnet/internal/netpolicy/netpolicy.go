// Package netpolicy flags the NetworkPolicies that nothing enforces. Postern's pod network enforces none.
package netpolicy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/fx"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
)

const (
	// repeatEvery is within the hour for which the API server keeps an Event.
	repeatEvery = 45 * time.Minute
	mostNamed   = 5
	cure        = "install a policy controller such as kube-router, or set flannel-backend: none and bring a CNI that has one"
)

// Module adds the check "network-policies", and an Event to each such policy.
var Module = fx.Module("netpolicy", fx.Provide(func(cfg *config.Config, log *slog.Logger) (controllers.Out, health.Out) {
	w := &watcher{ownNetwork: cfg.FlannelBackend != "none", log: log, policies: map[string]*policy{}, enforcers: map[string]bool{}}
	return controllers.Out{Controller: w}, health.Out{Check: health.Check{Name: "network-policies", Report: w.report}}
}))

type watcher struct {
	// ownNetwork is false under another CNI, of which nothing is known.
	ownNetwork bool
	log        *slog.Logger

	mu        sync.Mutex         // guards the rest, whose keys are NAMESPACE/NAME
	policies  map[string]*policy // but for those that are accepted as unenforced
	enforcers map[string]bool
}

func key(id controllers.Identity) string { return id.Namespace + "/" + id.Name }

func (*watcher) Name() string { return "network-policies" }

func (w *watcher) Register(r *controllers.Registry) error {
	if !w.ownNetwork {
		return nil
	}
	queue := controllers.NewQueue("record an Event on a NetworkPolicy", w.log)
	addAll := func() {
		for _, name := range w.unenforced() {
			queue.Add(name)
		}
	}
	setPolicy := func(p *policy, counts bool) {
		w.mu.Lock()
		defer w.mu.Unlock()
		if delete(w.policies, key(p.Identity)); counts {
			w.policies[key(p.Identity)] = p
			queue.Add(key(p.Identity))
		}
	}
	setDaemon := func(d *daemon, enforces bool) {
		w.mu.Lock()
		enforced := w.enforcers[key(d.Identity)]
		if delete(w.enforcers, key(d.Identity)); enforces {
			w.enforcers[key(d.Identity)] = true
		}
		w.mu.Unlock()
		if enforced {
			addAll()
		}
	}
	return errors.Join(
		controllers.Watch[*networkingv1.NetworkPolicy](r, r.Client().NetworkingV1().NetworkPolicies(""), trimPolicy, controllers.Handler[*policy]{
			Set: func(p *policy) { setPolicy(p, !p.accepted) }, Delete: func(p *policy) { setPolicy(p, false) },
		}),
		controllers.Watch[*appsv1.DaemonSet](r, r.Client().AppsV1().DaemonSets(""), trimDaemon, controllers.Handler[*daemon]{
			Set: func(d *daemon) { setDaemon(d, d.enforces) }, Delete: func(d *daemon) { setDaemon(d, false) },
		}),
		r.Lead(func(ctx context.Context) {
			for addAll(); background.Pause(ctx, repeatEvery); {
				addAll()
			}
		}),
		r.Lead(func(ctx context.Context) {
			queue.Run(ctx, func(ctx context.Context, name string) error { return w.warn(ctx, r.Client(), name) })
		}),
	)
}

func (w *watcher) unenforced() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.enforcers) > 0 {
		return nil
	}
	return slices.Sorted(maps.Keys(w.policies))
}

// warn keeps one Event for each policy.
func (w *watcher) warn(ctx context.Context, client kubernetes.Interface, name string) error {
	w.mu.Lock()
	p, enforced := w.policies[name], len(w.enforcers) > 0
	w.mu.Unlock()
	if p == nil || enforced {
		return nil
	}
	now, events := metav1.Now(), client.CoreV1().Events(p.Namespace)
	event := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: "not-enforced." + string(p.UID)},
		InvolvedObject: corev1.ObjectReference{APIVersion: "networking.k8s.io/v1", Kind: "NetworkPolicy", Namespace: p.Namespace, Name: p.Name, UID: p.UID},
		Type:           corev1.EventTypeWarning, Reason: "NotEnforced",
		Message:        "Nothing enforces this policy, so it blocks no traffic; " + cure,
		Source:         corev1.EventSource{Component: "postern"},
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	_, err := events.Create(ctx, event, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = events.Patch(ctx, event.Name, types.MergePatchType, fmt.Appendf(nil, `{"lastTimestamp":%q}`, now.UTC().Format(time.RFC3339)), metav1.PatchOptions{})
	}
	return err
}

func (w *watcher) report(context.Context) []health.Item {
	names := w.unenforced()
	if len(names) == 0 {
		return nil
	}
	list := strings.Join(names[:min(len(names), mostNamed)], ", ")
	if len(names) > mostNamed {
		list += fmt.Sprintf(" and %d more", len(names)-mostNamed)
	}
	return []health.Item{{Name: "NetworkPolicy", Detail: "not enforced: " + list + "; " + cure + ", or annotate each with " + annotation + "=" + unenforced}}
}
