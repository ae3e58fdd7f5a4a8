package dialcheck

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/internal/claimed"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// Run follows this node's Node and pods until ctx ends.
func (a *Authorizer) Run(ctx context.Context, api kubeapi.Core) error {
	log := a.Log.With("watch", "own pods")
	nodes, nodesErr := kubeapi.NewInformer(log, api.Client, kubeapi.Where(api.Nodes, "metadata.name", a.Node.Name), func(n *corev1.Node) *corev1.Node { return n })
	pods, podsErr := kubeapi.NewInformer(log, api.Client, kubeapi.Where(api.Pods, "spec.nodeName", a.Node.Name), TrimPod)
	if err := errors.Join(nodesErr, podsErr); err != nil {
		return err
	}
	nodeHandler, nodesErr := nodes.AddEventHandler(kubeapi.Events(a.SetNode, nil))
	podHandler, podsErr := pods.AddEventHandler(kubeapi.Events(a.SetPod, a.DeletePod))
	if err := errors.Join(nodesErr, podsErr); err != nil {
		return err
	}
	synced := make(chan struct{})
	a.change(func(*rules) { a.synced = synced })
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { nodes.RunWithContext(ctx) })
	running.Go(func() { pods.RunWithContext(ctx) })
	if toolscache.WaitFor(ctx, "", nodeHandler.HasSyncedChecker(), podHandler.HasSyncedChecker()) {
		log.Info("Listed this node's pods")
		close(synced)
		a.dropCachedPods()
		a.informed()
		a.keepCache(ctx)
	}
	return nil
}

// SetNode takes this node's Node.
func (a *Authorizer) SetNode(from *corev1.Node) {
	n := claimed.ByNode(from)
	n.IPs = slices.DeleteFunc(n.IPs, func(ip netip.Addr) bool { return !ip.IsGlobalUnicast() })
	ips := slices.Concat(a.Node.IPs(), n.IPs)
	if slices.ContainsFunc(from.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }) {
		ips = slices.Concat(n.IPs, a.Node.IPs())
	}
	a.change(func(r *rules) {
		r.nodeIPs, r.nodeNames, r.podCIDRs = ips, slices.Concat(a.Node.Names(), n.Names), n.PodCIDRs
		r.kubeletPort = cmp.Or(uint16(from.Status.DaemonEndpoints.KubeletEndpoint.Port), a.Kubelet.Port())
	})
}

// SetPod takes a new or changed pod of this node.
func (a *Authorizer) SetPod(p *Pod) {
	own := interfaces()
	a.change(func(r *rules) {
		r.interfaces = own
		a.logDifference(r.pods[p.UID], p)
		r.pods[p.UID] = p
	})
}

// DeletePod takes a pod that is gone.
func (a *Authorizer) DeletePod(p *Pod) {
	a.change(func(r *rules) {
		a.logDifference(r.pods[p.UID], nil)
		delete(r.pods, p.UID)
	})
}

func (a *Authorizer) logDifference(before, after *Pod) {
	only := func(verb string, in, notIn *Pod) {
		for _, ip := range cmp.Or(in, &Pod{}).ips {
			if notIn == nil || !slices.Contains(notIn.ips, ip) {
				a.Log.Debug("Tunnel authorizer " + verb + " Pod IP " + netip.PrefixFrom(ip, ip.BitLen()).String())
			}
		}
	}
	only("removing", before, after)
	only("adding", after, before)
}

// TrimPod keeps what the rules need of a pod.
func TrimPod(from *corev1.Pod) *Pod {
	p := &Pod{ObjectMeta: metav1.ObjectMeta{Namespace: from.Namespace, Name: from.Name, UID: from.UID, ResourceVersion: from.ResourceVersion}}
	if claimed.Finished(from) || from.Spec.NodeName == "" {
		return p
	}
	if !from.Spec.HostNetwork {
		p.ips = claimed.PodIPs(from)
	}
	for _, at := range claimed.HostPorts(from) {
		p.hostPorts = append(p.hostPorts, at.Port())
	}
	return p
}
