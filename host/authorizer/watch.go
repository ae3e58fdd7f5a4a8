package authorizer

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/routes"
)

// Name implements controllers.Controller.
func (*Authorizer) Name() string { return "tunnel-authorizer" }

// Register implements controllers.Controller.
func (a *Authorizer) Register(r *controllers.Registry) error {
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: a.setNode}); err != nil {
		return err
	}
	pods := controllers.Where(r.Client().CoreV1().Pods(""), "spec.nodeName", a.Node.Name)
	return controllers.Watch(r, pods, trimPod, controllers.Handler[*pod]{Set: a.setPod, Delete: a.deletePod})
}

func (a *Authorizer) setNode(from *corev1.Node) {
	n := routes.NodeOf(from)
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

func (a *Authorizer) setPod(p *pod) {
	own := interfaces()
	a.change(func(r *rules) {
		r.interfaces = own
		a.logDifference(r.pods[p.UID], p)
		r.pods[p.UID] = p
	})
}

func (a *Authorizer) deletePod(p *pod) {
	a.change(func(r *rules) {
		a.logDifference(r.pods[p.UID], nil)
		delete(r.pods, p.UID)
	})
}

func (a *Authorizer) logDifference(before, after *pod) {
	only := func(verb string, in, notIn *pod) {
		for _, ip := range cmp.Or(in, &pod{}).ips {
			if notIn == nil || !slices.Contains(notIn.ips, ip) {
				a.Log.Debug("Tunnel authorizer " + verb + " Pod IP " + netip.PrefixFrom(ip, ip.BitLen()).String())
			}
		}
	}
	only("removing", before, after)
	only("adding", after, before)
}

func trimPod(from *corev1.Pod) *pod {
	p := routes.PodOf(from)
	return &pod{Identity: p.Identity, ips: p.OwnIPs(), hostPorts: p.HostPorts()}
}
