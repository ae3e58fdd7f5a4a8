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
	// Self is this server.
	Self Server
	// Attached is set for a cluster that Postern does not run. Its nodes may
	// have addresses in Cluster, and they get no aliases.
	Attached bool
}

type objectKey struct{ namespace, name string }

type label struct{ namespace, key, value string }

type hostPort struct {
	node string
	port uint16
}

// A nodeRef leads from a pod to its node's current object with no lookup by name,
// which in a large cluster costs as much as all the rest.
type nodeRef struct {
	node *Node // nil while there is no such object
	pods int
}

// A podRef is a pod that has addresses of its own, and the way to its node.
type podRef struct {
	pod *Pod
	ref *nodeRef
}

// Index maps addresses and names to the objects that claim them. Its answers
// depend on the objects in it, not on the order in which they came.
type Index struct {
	log      *slog.Logger
	networks Networks

	mu           sync.RWMutex  // guards the rest
	changed      chan struct{} // nil while nobody has asked for it
	nodesChanged chan struct{}

	serverIPs       claims[netip.Addr, string] // by server name
	serverNames     claims[string, string]
	controlPlaneIPs claims[netip.Addr, string] // by node name

	// Refused addresses and names are kept here too, and left out at each lookup.
	nodes        map[string]*Node
	nodeIPs      claims[netip.Addr, *Node]
	nodeNames    claims[string, *Node]
	aliases      claims[netip.Addr, *Node]
	claimedCIDRs bart.Table[[]*Node]
	podCIDRs     bart.Table[*Node] // those that are not refused

	pods      map[objectKey]*Pod
	podIPs    soleClaims[netip.Addr, podRef]
	hostPorts claims[hostPort, *Pod]
	nodeRefs  map[string]*nodeRef // by node name

	services   map[objectKey]*Service
	serviceIPs claims[netip.Addr, *Service]
	selectors  claims[label, *Service] // by the first label of the selector

	slices        map[objectKey]*EndpointSlice
	serviceSlices claims[objectKey, *EndpointSlice]
}

// NewIndex returns an empty index.
func NewIndex(log *slog.Logger, networks Networks) *Index {
	x := &Index{
		nodesChanged:    make(chan struct{}),
		controlPlaneIPs: claims[netip.Addr, string]{},
		aliases:         claims[netip.Addr, *Node]{},
		selectors:       claims[label, *Service]{},
		log:             log,
		networks:        networks,
		nodes:           map[string]*Node{},
		nodeIPs:         claims[netip.Addr, *Node]{},
		nodeNames:       claims[string, *Node]{},
		pods:            map[objectKey]*Pod{},
		podIPs:          soleClaims[netip.Addr, podRef]{map[netip.Addr]podRef{}, claims[netip.Addr, podRef]{}},
		nodeRefs:        map[string]*nodeRef{},
		hostPorts:       claims[hostPort, *Pod]{},
		services:        map[objectKey]*Service{},
		serviceIPs:      claims[netip.Addr, *Service]{},
		slices:          map[objectKey]*EndpointSlice{},
		serviceSlices:   claims[objectKey, *EndpointSlice]{},
	}
	x.SetServers(nil)
	return x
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

// NodesChanged is Changed for nodes and servers only.
func (x *Index) NodesChanged() <-chan struct{} {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.nodesChanged
}

func (x *Index) writeNodes(change func()) {
	x.write(func() {
		change()
		close(x.nodesChanged)
		x.nodesChanged = make(chan struct{})
	})
}

// SetNode adds a node, in the place of any of that name.
func (x *Index) SetNode(n *Node) {
	old := x.Node(n.Name)
	if reflect.DeepEqual(old, n) {
		return // most updates are heartbeats
	}
	x.writeNodes(func() { put(x.nodes, n, x.claimNode) })
	if old == nil || !slices.Equal(old.IPs, n.IPs) {
		x.logIPs("updating", n.Name, "IP", n.IPs)
		x.warnOfSharedAddress(n)
	}
	for _, c := range x.claimsOf(n) {
		if c.err != nil && (old == nil || !slices.ContainsFunc(x.claimsOf(old), func(was nodeClaim) bool { return was.address == c.address })) {
			x.log.Warn("A node's claim is refused, and attracts no connection", "node", n.Name, "claim", c.what+" "+c.address, "cause", c.err)
		}
	}
}

// DeleteNode removes a node, unless another has taken its name.
func (x *Index) DeleteNode(n *Node) {
	x.writeNodes(func() { drop(x.nodes, n, x.claimNode) })
	x.logIPs("removing", n.Name, "IP", n.IPs)
}

func (x *Index) claimNode(op claimOp, n *Node) {
	if ref := x.nodeRefs[n.Name]; ref != nil {
		ref.node = x.nodes[n.Name]
	}
	for _, ip := range n.IPs {
		x.nodeIPs.apply(op, ip, n)
		if n.ControlPlane {
			x.controlPlaneIPs.apply(op, ip, n.Name)
		}
	}
	for _, name := range n.Names {
		x.nodeNames.apply(op, name, n)
	}
	for _, cidr := range n.PodCIDRs {
		x.claimPodCIDR(op, n, cidr)
	}
	x.aliases.apply(op, Alias(n.Name), n)
}

// SetPod adds a pod, in the place of any of that name.
func (x *Index) SetPod(p *Pod) {
	var old *Pod
	x.write(func() { old = put(x.pods, p, x.claimPod) })
	if old != nil {
		if old.Node == p.Node && slices.Equal(old.OwnIPs(), p.OwnIPs()) {
			return
		}
		x.logIPs("removing", old.Node, "Pod IP", old.OwnIPs())
	}
	x.logIPs("updating", p.Node, "Pod IP", p.OwnIPs())
}

// DeletePod removes a pod, unless another has taken its name.
func (x *Index) DeletePod(p *Pod) {
	x.write(func() { drop(x.pods, p, x.claimPod) })
	x.logIPs("removing", p.Node, "Pod IP", p.OwnIPs())
}

func (x *Index) claimPod(op claimOp, p *Pod) {
	for _, ip := range p.OwnIPs() {
		ref := x.nodeRefs[p.Node]
		if ref == nil {
			ref = &nodeRef{node: x.nodes[p.Node]}
			x.nodeRefs[p.Node] = ref
		}
		if ref.pods += int(op); ref.pods == 0 {
			delete(x.nodeRefs, p.Node)
		}
		x.podIPs.apply(op, ip, podRef{p, ref})
	}
	for _, port := range p.hostPorts {
		x.hostPorts.apply(op, hostPort{p.Node, port.Port()}, p)
	}
}

// SetService adds a Service, in the place of any of that name.
func (x *Index) SetService(s *Service) { x.write(func() { put(x.services, s, x.claimService) }) }

// DeleteService removes a Service, unless another has taken its name.
func (x *Index) DeleteService(s *Service) { x.write(func() { drop(x.services, s, x.claimService) }) }

func (x *Index) claimService(op claimOp, s *Service) {
	for _, ip := range s.IPs {
		x.serviceIPs.apply(op, ip, s)
	}
	for key, value := range s.selector.All() {
		x.selectors.apply(op, label{s.Namespace, key, value}, s)
		break
	}
}

// SetEndpointSlice adds a slice, in the place of any of that name.
func (x *Index) SetEndpointSlice(s *EndpointSlice) {
	x.write(func() { put(x.slices, s, x.claimSlice) })
}

// DeleteEndpointSlice removes a slice, unless another has taken its name.
func (x *Index) DeleteEndpointSlice(s *EndpointSlice) {
	x.write(func() { drop(x.slices, s, x.claimSlice) })
}

func (x *Index) claimSlice(op claimOp, s *EndpointSlice) {
	x.serviceSlices.apply(op, objectKey{s.Namespace, s.service}, s)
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

// warnOfSharedAddress looks only at the address that the API server would dial. Nodes
// behind one NAT share an external address, and nothing is wrong with that.
func (x *Index) warnOfSharedAddress(n *Node) {
	x.mu.RLock()
	owners := x.nodesAt(n.IP())
	x.mu.RUnlock()
	cure := "none, unless a Node is stale: each kubelet is reached through an address of type " + string(AliasAddressType)
	if x.networks.Attached {
		cure = AmbiguityCure
	}
	if len(owners) > 1 {
		x.log.Warn("Nodes share an address, which is ambiguous while more than one of them is live",
			"address", n.IP(), "nodes", NameSome(owners), "cure", cure)
	}
}
