// Package routes keeps the index that says what listens at an address: a
// kubelet, another port of a node, a pod or a Service. It holds facts only;
// the policies decide what to do with them.
package routes

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"github.com/gaissmai/bart"
)

// Networks are the cluster's configured address ranges.
type Networks struct {
	Cluster []netip.Prefix
	Service []netip.Prefix
}

type objectKey struct{ namespace, name string }

type hostPort struct {
	node string
	port uint16
}

// A home leads from a pod to its node's current object with no lookup by name,
// which in a large cluster costs as much as all the rest.
type home struct {
	node      *Node // nil while there is no such object
	residents int
}

// A resident is a pod that has addresses of its own.
type resident struct {
	pod  *Pod
	home *home
}

// Index maps addresses and names to the objects that claim them. Its answers
// depend on the objects in it, not on the order in which they came.
type Index struct {
	log      *slog.Logger
	networks Networks

	mu      sync.RWMutex  // guards the rest
	changed chan struct{} // nil while nobody has asked for it

	nodes     map[string]*Node
	nodeIPs   claims[netip.Addr, *Node]
	nodeNames claims[string, *Node]
	podCIDRs  bart.Table[[]*Node]

	pods      map[objectKey]*Pod
	podIPs    soleClaims[netip.Addr, resident]
	hostPorts claims[hostPort, *Pod]
	homes     map[string]*home // by node name

	services   map[objectKey]*Service
	serviceIPs claims[netip.Addr, *Service]

	slices        map[objectKey]*EndpointSlice
	serviceSlices claims[objectKey, *EndpointSlice]
}

// NewIndex returns an empty index.
func NewIndex(log *slog.Logger, networks Networks) *Index {
	return &Index{
		log:           log,
		networks:      networks,
		nodes:         map[string]*Node{},
		nodeIPs:       claims[netip.Addr, *Node]{},
		nodeNames:     claims[string, *Node]{},
		pods:          map[objectKey]*Pod{},
		podIPs:        newSoleClaims[netip.Addr, resident](),
		homes:         map[string]*home{},
		hostPorts:     claims[hostPort, *Pod]{},
		services:      map[objectKey]*Service{},
		serviceIPs:    claims[netip.Addr, *Service]{},
		slices:        map[objectKey]*EndpointSlice{},
		serviceSlices: claims[objectKey, *EndpointSlice]{},
	}
}

// Changed returns a channel that is closed at the next change. Take it before
// the lookup whose answer is to be watched.
func (x *Index) Changed() <-chan struct{} {
	x.mu.RLock()
	changed := x.changed
	x.mu.RUnlock()
	if changed != nil {
		return changed
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.changed == nil {
		x.changed = make(chan struct{})
	}
	return x.changed
}

func (x *Index) write(change func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	change()
	if x.changed != nil {
		close(x.changed)
		x.changed = nil
	}
}

// SetNode adds a node, in the place of any of that name.
func (x *Index) SetNode(n *Node) {
	old := x.Node(n.Name)
	if reflect.DeepEqual(old, n) {
		return // most updates are heartbeats
	}
	x.write(func() {
		x.dropNode(x.nodes[n.Name])
		x.nodes[n.Name] = n
		if h := x.homes[n.Name]; h != nil {
			h.node = n
		}
		for _, ip := range n.IPs {
			x.nodeIPs.add(ip, n)
		}
		for _, name := range n.Names {
			x.nodeNames.add(name, n)
		}
		for _, cidr := range n.PodCIDRs {
			owners, _ := x.podCIDRs.Get(cidr)
			x.podCIDRs.Insert(cidr, with(owners, n))
		}
	})
	if old == nil || !slices.Equal(old.IPs, n.IPs) {
		x.logIPs("updating", n.Name, "IP", n.IPs)
		x.warnOfClash(n)
	}
}

// DeleteNode removes a node, unless another has taken its name.
func (x *Index) DeleteNode(n *Node) {
	x.write(func() {
		if held := x.nodes[n.Name]; held != nil && held.UID == n.UID {
			x.dropNode(held)
		}
	})
	x.logIPs("removing", n.Name, "IP", n.IPs)
}

func (x *Index) dropNode(n *Node) {
	if n == nil {
		return
	}
	delete(x.nodes, n.Name)
	if h := x.homes[n.Name]; h != nil {
		h.node = nil
	}
	for _, ip := range n.IPs {
		x.nodeIPs.remove(ip, n)
	}
	for _, name := range n.Names {
		x.nodeNames.remove(name, n)
	}
	for _, cidr := range n.PodCIDRs {
		owners, _ := x.podCIDRs.Get(cidr)
		if owners = without(owners, n); len(owners) > 0 {
			x.podCIDRs.Insert(cidr, owners)
		} else {
			x.podCIDRs.Delete(cidr)
		}
	}
}

// SetPod adds a pod, in the place of any of that name.
func (x *Index) SetPod(p *Pod) {
	key := objectKey{p.Namespace, p.Name}
	var old *Pod
	x.write(func() {
		old = x.pods[key]
		x.dropPod(old)
		x.pods[key] = p
		for _, ip := range p.ownIPs() {
			x.podIPs.add(ip, resident{p, x.moveIn(p.Node)})
		}
		for _, port := range p.hostPorts {
			x.hostPorts.add(hostPort{p.Node, port.Port()}, p)
		}
	})
	if old != nil {
		if old.Node == p.Node && slices.Equal(old.ownIPs(), p.ownIPs()) {
			return
		}
		x.logIPs("removing", old.Node, "Pod IP", old.ownIPs())
	}
	x.logIPs("updating", p.Node, "Pod IP", p.ownIPs())
}

// DeletePod removes a pod, unless another has taken its name.
func (x *Index) DeletePod(p *Pod) {
	x.write(func() {
		if held := x.pods[objectKey{p.Namespace, p.Name}]; held != nil && held.UID == p.UID {
			x.dropPod(held)
		}
	})
	x.logIPs("removing", p.Node, "Pod IP", p.ownIPs())
}

func (x *Index) dropPod(p *Pod) {
	if p == nil {
		return
	}
	delete(x.pods, objectKey{p.Namespace, p.Name})
	for _, ip := range p.ownIPs() {
		x.podIPs.remove(ip, resident{p, x.moveOut(p.Node)})
	}
	for _, port := range p.hostPorts {
		x.hostPorts.remove(hostPort{p.Node, port.Port()}, p)
	}
}

func (x *Index) moveIn(node string) *home {
	h := x.homes[node]
	if h == nil {
		h = &home{node: x.nodes[node]}
		x.homes[node] = h
	}
	h.residents++
	return h
}

func (x *Index) moveOut(node string) *home {
	h := x.homes[node]
	if h.residents--; h.residents == 0 {
		delete(x.homes, node)
	}
	return h
}

// SetService adds a Service, in the place of any of that name.
func (x *Index) SetService(s *Service) {
	key := objectKey{s.Namespace, s.Name}
	x.write(func() {
		x.dropService(x.services[key])
		x.services[key] = s
		for _, ip := range s.IPs {
			x.serviceIPs.add(ip, s)
		}
	})
}

// DeleteService removes a Service, unless another has taken its name.
func (x *Index) DeleteService(s *Service) {
	x.write(func() {
		if held := x.services[objectKey{s.Namespace, s.Name}]; held != nil && held.UID == s.UID {
			x.dropService(held)
		}
	})
}

func (x *Index) dropService(s *Service) {
	if s == nil {
		return
	}
	delete(x.services, objectKey{s.Namespace, s.Name})
	for _, ip := range s.IPs {
		x.serviceIPs.remove(ip, s)
	}
}

// SetEndpointSlice adds a slice, in the place of any of that name.
func (x *Index) SetEndpointSlice(s *EndpointSlice) {
	key := objectKey{s.Namespace, s.Name}
	x.write(func() {
		x.dropSlice(x.slices[key])
		x.slices[key] = s
		x.serviceSlices.add(objectKey{s.Namespace, s.service}, s)
	})
}

// DeleteEndpointSlice removes a slice, unless another has taken its name.
func (x *Index) DeleteEndpointSlice(s *EndpointSlice) {
	x.write(func() {
		if held := x.slices[objectKey{s.Namespace, s.Name}]; held != nil && held.UID == s.UID {
			x.dropSlice(held)
		}
	})
}

func (x *Index) dropSlice(s *EndpointSlice) {
	if s == nil {
		return
	}
	delete(x.slices, objectKey{s.Namespace, s.Name})
	x.serviceSlices.remove(objectKey{s.Namespace, s.service}, s)
}

// logIPs words its lines as k3s does, since operators search for them.
func (x *Index) logIPs(verb, node, what string, ips []netip.Addr) {
	if !x.log.Enabled(context.Background(), slog.LevelDebug) {
		return
	}
	for _, ip := range ips {
		x.log.Debug(fmt.Sprintf("Tunnel server egress proxy %s Node %s %s %s/%d", verb, node, what, ip, ip.BitLen()))
	}
}

// warnOfClash looks only at the address that the API server would dial. Nodes
// behind one NAT share an external address, and nothing is wrong with that.
func (x *Index) warnOfClash(n *Node) {
	x.mu.RLock()
	owners := x.nodeIPs[n.IP()]
	x.mu.RUnlock()
	if len(owners) > 1 {
		x.log.Warn("Nodes share an address, which is ambiguous while more than one of them is live",
			"address", n.IP(), "nodes", NameSome(owners), "cure", AmbiguityCure)
	}
}
