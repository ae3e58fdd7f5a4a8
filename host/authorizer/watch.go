package authorizer

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/controllers"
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

func (a *Authorizer) setNode(node *corev1.Node) {
	ips, names := a.Node.IPs(), a.Node.Names()
	var internal []netip.Addr
	for _, address := range node.Status.Addresses {
		switch ip, err := netip.ParseAddr(address.Address); {
		case err != nil:
			names = append(names, address.Address)
		case address.Type == corev1.NodeInternalIP:
			internal = append(internal, ip.Unmap())
		default:
			ips = append(ips, ip.Unmap())
		}
	}
	var cidrs []netip.Prefix
	for _, text := range node.Spec.PodCIDRs {
		if cidr, err := netip.ParsePrefix(text); err == nil {
			cidrs = append(cidrs, cidr)
		}
	}
	a.change(func(r *rules) {
		r.nodeIPs, r.nodeNames, r.podCIDRs = append(internal, ips...), names, cidrs
		r.kubeletPort = cmp.Or(uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port), a.Kubelet.Port())
	})
}

func (a *Authorizer) setPod(p *pod) {
	a.change(func(r *rules) {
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
	p := &pod{Identity: controllers.IdentityOf(&from.ObjectMeta)}
	if from.Status.Phase == corev1.PodSucceeded || from.Status.Phase == corev1.PodFailed {
		return p
	}
	for _, podIP := range from.Status.PodIPs {
		if ip, err := netip.ParseAddr(podIP.IP); err == nil && !from.Spec.HostNetwork {
			p.ips = append(p.ips, ip.Unmap())
		}
	}
	// Init containers count, since a sidecar is one.
	for _, container := range slices.Concat(from.Spec.InitContainers, from.Spec.Containers) {
		for _, port := range container.Ports {
			number := port.HostPort
			if from.Spec.HostNetwork {
				number = port.ContainerPort
			}
			if number != 0 && cmp.Or(port.Protocol, corev1.ProtocolTCP) == corev1.ProtocolTCP {
				p.hostPorts = append(p.hostPorts, uint16(number))
			}
		}
	}
	return p
}
