// Package site works out what Services and cluster DNS should answer on a node
// that is cut off, from the last objects that it saw and what its kubelet says now.
package site

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Facts are what a cut-off node knows. Nothing here changes them.
type Facts struct {
	Node string
	// Pods are the node's own, with the status that its kubelet last reported.
	Pods     []*corev1.Pod
	Services []*corev1.Service
	Slices   []*discoveryv1.EndpointSlice
	// ClusterDNS are the addresses of the DNS Service, and Resolvers take its place.
	ClusterDNS []netip.Addr
	Resolvers  []Resolver
}

// A Resolver is where the node answers DNS in one IP family.
type Resolver struct {
	IP       netip.Addr
	UDP, TCP uint16
}

// A View is the Services as a cut-off node should see them. It never changes.
type View struct {
	node     string
	services map[types.NamespacedName]*corev1.Service
	slices   map[types.NamespacedName][]*discoveryv1.EndpointSlice
	byName   map[types.NamespacedName]*discoveryv1.EndpointSlice
}

// NewView gives the node's own endpoints their present address and readiness. A Service
// that has a ready one loses all others, since most of those are beyond the lost link.
func NewView(f Facts) *View {
	v := &View{
		node: f.Node, services: map[types.NamespacedName]*corev1.Service{},
		slices: map[types.NamespacedName][]*discoveryv1.EndpointSlice{}, byName: map[types.NamespacedName]*discoveryv1.EndpointSlice{},
	}
	pods := map[types.UID]*corev1.Pod{}
	for _, pod := range f.Pods {
		pods[pod.UID] = pod
	}
	for _, service := range f.Services {
		v.services[types.NamespacedName{Namespace: service.Namespace, Name: service.Name}] = service
	}
	for _, slice := range f.Slices {
		slice = slice.DeepCopy()
		name := types.NamespacedName{Namespace: slice.Namespace, Name: slice.Labels[discoveryv1.LabelServiceName]}
		v.slices[name] = append(v.slices[name], slice)
		v.byName[types.NamespacedName{Namespace: slice.Namespace, Name: slice.Name}] = slice
	}
	for name, service := range v.services {
		for _, slice := range v.slices[name] {
			v.refresh(slice, service, pods)
		}
		switch {
		case slices.ContainsFunc(f.ClusterDNS, func(ip netip.Addr) bool { return slices.Contains(service.Spec.ClusterIPs, ip.String()) }):
			for _, slice := range v.slices[name] {
				v.redirectDNS(slice, service, f.Resolvers)
			}
		// Members of a headless Service are also looked up one by one.
		case service.Spec.ClusterIP != corev1.ClusterIPNone:
			v.preferOwn(v.slices[name])
		}
	}
	return v
}

// Slice returns a copy of what stands in for one of Facts.Slices, or of slice itself if it is none of them.
func (v *View) Slice(slice *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	if own := v.byName[types.NamespacedName{Namespace: slice.Namespace, Name: slice.Name}]; own != nil {
		slice = own
	}
	return slice.DeepCopy()
}

// Ready is the kubelet's own opinion. The Ready condition is not: the controller manager clears it on a silent node.
func Ready(pod *corev1.Pod) bool {
	return Holds(pod, corev1.ContainersReady) &&
		!slices.ContainsFunc(pod.Spec.ReadinessGates, func(g corev1.PodReadinessGate) bool { return !Holds(pod, g.ConditionType) })
}

// Holds reports whether a pod's condition is true.
func Holds(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
}

func (v *View) isOwn(e discoveryv1.Endpoint) bool { return e.NodeName != nil && *e.NodeName == v.node }

func isReady(e discoveryv1.Endpoint) bool { return e.Conditions.Ready == nil || *e.Conditions.Ready }

func inFamily(ip netip.Addr, slice *discoveryv1.EndpointSlice) bool {
	return ip.Is4() && slice.AddressType == discoveryv1.AddressTypeIPv4 || ip.Is6() && slice.AddressType == discoveryv1.AddressTypeIPv6
}

func (v *View) refresh(slice *discoveryv1.EndpointSlice, service *corev1.Service, pods map[types.UID]*corev1.Pod) {
	var kept []discoveryv1.Endpoint
	for _, e := range slice.Endpoints {
		if !v.isOwn(e) || e.TargetRef == nil || e.TargetRef.Kind != "Pod" {
			kept = append(kept, e)
			continue
		}
		pod := pods[e.TargetRef.UID]
		if pod == nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
			continue
		}
		serving, terminating := Ready(pod), pod.DeletionTimestamp != nil
		ready := service.Spec.PublishNotReadyAddresses || serving && !terminating
		e.Conditions = discoveryv1.EndpointConditions{Ready: &ready, Serving: &serving, Terminating: &terminating}
		for _, address := range pod.Status.PodIPs {
			if ip, err := netip.ParseAddr(address.IP); err == nil && inFamily(ip, slice) {
				e.Addresses = []string{address.IP}
				kept = append(kept, e)
			}
		}
	}
	slice.Endpoints = kept
}

func (v *View) preferOwn(all []*discoveryv1.EndpointSlice) {
	served := map[discoveryv1.AddressType]bool{}
	for _, slice := range all {
		if slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return v.isOwn(e) && isReady(e) }) {
			served[slice.AddressType] = true
		}
	}
	for _, slice := range all {
		if served[slice.AddressType] {
			slice.Endpoints = slices.DeleteFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return !v.isOwn(e) })
		}
	}
}

// redirectDNS passes over even a CoreDNS pod of this node, which cannot start without the API.
func (v *View) redirectDNS(slice *discoveryv1.EndpointSlice, service *corev1.Service, resolvers []Resolver) {
	i := slices.IndexFunc(resolvers, func(r Resolver) bool { return inFamily(r.IP, slice) })
	if i < 0 {
		return
	}
	slice.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{resolvers[i].IP.String()}, NodeName: &v.node}}
	slice.Ports = nil
	for _, port := range service.Spec.Ports {
		number := map[corev1.Protocol]uint16{corev1.ProtocolUDP: resolvers[i].UDP, corev1.ProtocolTCP: resolvers[i].TCP}[port.Protocol]
		if port.Port == 53 && number != 0 {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: new(int32(number))})
		}
	}
}
