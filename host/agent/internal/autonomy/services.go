package autonomy

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/agent/internal/site"
	"github.com/postern-project/postern/host/background"
)

const (
	maxCatchUp = time.Minute
	// endpointsLag is left for the controller manager to follow the pods' status.
	endpointsLag = 3 * time.Second
)

// localView is the site.View of the store, made when it is first needed after a change.
type localView struct {
	mu    sync.Mutex
	view  *site.View
	pods  []*corev1.Pod
	stale <-chan struct{}
	// frozen keeps the view while the store takes in the server's outdated pods.
	frozen bool
}

func (p *Proxy) view() *site.View {
	l := &p.local
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.stale:
		if !l.frozen {
			l.view = nil
		}
	default:
	}
	if l.view == nil {
		l.stale, l.pods = p.store.Changed(), apicache.All[*corev1.Pod](p.store, apicache.Kubelet)
		l.view = site.NewView(site.Facts{
			Node: p.node, Pods: l.pods, ClusterDNS: p.settings.Cluster.ClusterDNS, Resolvers: p.resolvers,
			Services: apicache.All[*corev1.Service](p.store, apicache.KubeProxy),
			Slices:   apicache.All[*discoveryv1.EndpointSlice](p.store, apicache.KubeProxy),
		})
	}
	return l.view
}

func (p *Proxy) freezeView(frozen bool) {
	if frozen {
		p.view()
		// The kubelet reports a pod's status again only if it sees that the server's differs.
		p.reads.expire("pods")
	}
	p.local.mu.Lock()
	defer p.local.mu.Unlock()
	p.local.frozen = frozen
}

// catchUp hands Services back to the servers once these know the truth about the node's
// pods. Until then their endpoints are not ready, or have the addresses from before a reboot.
func (p *Proxy) catchUp(ctx context.Context) {
	p.local.mu.Lock()
	addresses := map[types.UID][]corev1.PodIP{}
	for _, pod := range p.local.pods {
		if site.Ready(pod) {
			addresses[pod.UID] = pod.Status.PodIPs
		}
	}
	p.local.mu.Unlock()
	outdated := func(pod *corev1.Pod) bool {
		ips, ready := addresses[pod.UID]
		return ready && pod.DeletionTimestamp == nil && (!site.Holds(pod, corev1.PodReady) || !slices.Equal(ips, pod.Status.PodIPs))
	}
	limit, cancel := context.WithTimeout(ctx, maxCatchUp)
	defer cancel()
	for background.Pause(limit, 250*time.Millisecond) {
		if p.reads.anyFresh("pods") && !slices.ContainsFunc(apicache.All[*corev1.Pod](p.store, apicache.Kubelet), outdated) {
			break
		}
	}
	if background.Pause(ctx, endpointsLag) {
		p.link.enter(online, time.Time{})
		p.freezeView(false)
		p.log.Info("The node has caught up")
	}
}

// serveDNS listens all the time, but is sent queries only while the node is offline.
func (p *Proxy) serveDNS(ctx context.Context) {
	clients := slices.Clone(p.settings.Cluster.ClusterCIDR)
	for _, ip := range p.settings.NodeIPs {
		clients = append(clients, netip.PrefixFrom(ip, ip.BitLen()))
	}
	server := site.NewDNS(p.settings.Cluster.ClusterDomain, p.view, clients, site.NameServers(p.settings.ResolvConf))
	var resolvers []site.Resolver
	for _, ip := range p.settings.NodeIPs {
		resolver, err := server.Listen(ctx, &p.running, ip)
		if err != nil {
			p.log.Warn("Cannot listen for DNS, so pods will have none while the node is offline", "error", err)
			continue
		}
		resolvers = append(resolvers, resolver)
	}
	p.local.mu.Lock()
	defer p.local.mu.Unlock()
	p.resolvers, p.local.view = resolvers, nil
}

// followHeadless reads through the proxy what DNS needs and kube-proxy leaves out.
func (p *Proxy) followHeadless(ctx context.Context, client kubernetes.Interface) {
	for example, source := range map[runtime.Object]*cache.ListWatch{
		&corev1.Service{}: cache.NewFilteredListWatchFromClient(client.CoreV1().RESTClient(), "services", "",
			func(o *metav1.ListOptions) { o.FieldSelector = "spec.clusterIP=None" }),
		&discoveryv1.EndpointSlice{}: cache.NewFilteredListWatchFromClient(client.DiscoveryV1().RESTClient(), "endpointslices", "",
			func(o *metav1.ListOptions) { o.LabelSelector = corev1.IsHeadlessService }),
	} {
		// Nobody reads this store: what counts is what the proxy records.
		p.running.Go(func() {
			cache.NewReflector(source, example, cache.NewStore(cache.MetaNamespaceKeyFunc), 0).RunWithContext(ctx)
		})
	}
}
