package egress

import (
	"context"
	"fmt"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/routes"
)

const (
	// maxShared bounds the status of a cluster where every site has the same addresses.
	maxShared   = 10
	maxRefusals = 100
)

func healthCheck(r *Router) health.Out {
	return health.Out{Check: health.Check{Name: "routing", Report: r.report}}
}

func (r *Router) report(context.Context) []health.Item {
	if !r.hasSynced() {
		return []health.Item{{Name: "index", Detail: "waiting for the first list from the API server; connections get 503 until then", Gates: true}}
	}
	size := r.index.Size()
	index := health.Item{
		Name: "index", Healthy: true, Gates: true,
		Detail: fmt.Sprintf("%s mode; %d nodes, %d pods, %d services", r.mode(), size.Nodes, size.Pods, size.Services),
	}
	return slices.Concat([]health.Item{index}, worstFirst(r.sharedAddresses(), maxShared, "shared addresses"), worstFirst(r.refusals(), maxRefusals, "refused claims"))
}

// worstFirst keeps up to limit items, and counts the rest.
func worstFirst(items []health.Item, limit int, what string) []health.Item {
	if len(items) <= limit {
		return items
	}
	order := slices.Concat(
		slices.DeleteFunc(slices.Clone(items), func(i health.Item) bool { return i.Healthy }),
		slices.DeleteFunc(items, func(i health.Item) bool { return !i.Healthy }))
	return append(order[:limit], health.Item{Name: what, Healthy: true, Detail: fmt.Sprintf("%d more; postern routes lists them", len(order)-limit)})
}

func (r *Router) sharedAddresses() (items []health.Item) {
	for _, shared := range r.index.Clashes() {
		live := slices.DeleteFunc(slices.Clone(shared.Nodes), func(n *routes.Node) bool { return n.Silent && !r.connected(n.Name) })
		if len(live) < 2 {
			continue
		}
		item := health.Item{Name: shared.IP.String(), Detail: "ambiguous: shared by nodes " + routes.NameSome(live)}
		item.Healthy = !slices.ContainsFunc(live, func(n *routes.Node) bool { return r.kubeletHost(n) == shared.IP.String() })
		if item.Healthy {
			item.Detail += "; the API server tells their kubelets apart"
		} else {
			item.Detail += "; " + r.sharedCure()
		}
		items = append(items, item)
	}
	return items
}

func (r *Router) refusals() (items []health.Item) {
	for _, refusal := range r.index.Refusals() {
		detail := fmt.Sprintf("its claim to the %s is refused: %v", plaintext.Line(refusal.Claim, maxRecorded), refusal.Cause)
		if !refusal.Harmless {
			detail += "; correct the node's settings, and delete the Node if it is a pod CIDR or the node is not to be trusted"
		}
		items = append(items, health.Item{Name: refusal.Node, Healthy: refusal.Harmless, Detail: detail})
	}
	return items
}

// headlessWebhooks names the admission webhooks that the API server refuses to
// call. It does so before it dials, so no connection would ever show it.
func headlessWebhooks(ctx context.Context, index *routes.Index, client kubernetes.Interface) (items []health.Item) {
	if !slices.ContainsFunc(index.Services(), (*routes.Service).Headless) {
		return nil
	}
	check := func(name string, config admissionv1.WebhookClientConfig) {
		if ref := config.Service; ref != nil {
			if s := index.Service(ref.Namespace, ref.Name); s != nil && s.Headless() {
				items = append(items, health.Item{Name: name, Detail: fmt.Sprintf("its service %s/%s is headless, which the API server cannot call; "+
					"give the Service a ClusterIP, or set kube-apiserver-arg: enable-aggregator-routing=true", s.Namespace, s.Name)})
			}
		}
	}
	// An API server that does not answer has a check of its own.
	admission, cached := client.AdmissionregistrationV1(), metav1.ListOptions{ResourceVersion: "0"}
	if list, err := admission.ValidatingWebhookConfigurations().List(ctx, cached); err == nil {
		for _, c := range list.Items {
			for _, hook := range c.Webhooks {
				check(hook.Name, hook.ClientConfig)
			}
		}
	}
	if list, err := admission.MutatingWebhookConfigurations().List(ctx, cached); err == nil {
		for _, c := range list.Items {
			for _, hook := range c.Webhooks {
				check(hook.Name, hook.ClientConfig)
			}
		}
	}
	return items
}
