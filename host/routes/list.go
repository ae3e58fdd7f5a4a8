package routes

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/postern-project/postern/sdk"
)

// EntryKind says what sort of claim an Entry is.
type EntryKind string

// The kinds of entry.
const (
	EntryNode     EntryKind = "node"
	EntryPodCIDR  EntryKind = "pod-cidr"
	EntryPod      EntryKind = "pod"
	EntryHostPort EntryKind = "host-port"
	EntryService  EntryKind = "service"
)

// EntryKinds lists the kinds in the order in which Entries returns them.
var EntryKinds = []EntryKind{EntryNode, EntryPodCIDR, EntryPod, EntryHostPort, EntryService}

// Entry is one object's claim to one address, name or range.
type Entry struct {
	Address string    `json:"address"`
	Kind    EntryKind `json:"kind"`
	// Object is NAME for a node, and else NAMESPACE/NAME.
	Object string `json:"object"`
	Node   string `json:"node,omitempty"`
	Note   string `json:"note,omitempty"`

	ip netip.Addr // for sorting
}

// Entries lists every claim. It holds the lock only for moments, so that
// listing a large cluster delays no connection, and is therefore no snapshot.
func (x *Index) Entries() []Entry {
	x.mu.RLock()
	nodes, pods, services := values(x.nodes), values(x.pods), values(x.services)
	x.mu.RUnlock()
	entries := make([]Entry, 0, 3*len(nodes)+len(pods)+len(services))
	for _, n := range nodes {
		entries = x.appendNode(entries, n)
	}
	for _, p := range pods {
		entries = x.appendPod(entries, p)
	}
	for _, s := range services {
		entries = x.appendService(entries, s)
	}
	slices.SortFunc(entries, func(a, b Entry) int {
		if a.Kind != b.Kind {
			return slices.Index(EntryKinds, a.Kind) - slices.Index(EntryKinds, b.Kind)
		}
		if a.Kind == EntryNode {
			return cmp.Or(strings.Compare(a.Object, b.Object), strings.Compare(a.Address, b.Address))
		}
		return cmp.Or(a.ip.Compare(b.ip), strings.Compare(a.Address, b.Address), strings.Compare(a.Object, b.Object))
	})
	return entries
}

func (x *Index) appendNode(entries []Entry, n *Node) []Entry {
	for _, c := range x.claimsOf(n) {
		e := Entry{Address: c.address, Kind: EntryNode, Object: n.Name, Node: n.Name}
		if c.what == claimedCIDR {
			e.Kind, e.ip = EntryPodCIDR, c.ip
		}
		switch {
		case c.err != nil:
			e.Note = "refused: " + c.err.Error()
		case c.what == claimedIP:
			e.Note = x.Lookup(netip.AddrPortFrom(c.ip, n.KubeletPort)).note(n)
		case c.what == claimedName:
			m, _ := x.LookupName(c.address, n.KubeletPort)
			e.Note = m.note(n)
		}
		entries = append(entries, e)
	}
	if alias := Alias(n.Name).String(); n.Alias == alias {
		entries = append(entries, Entry{Address: alias, Kind: EntryNode, Object: n.Name, Node: n.Name, Note: "alias, which the API server dials"})
	}
	return entries
}

// note says how n's claim to the match's address fares.
func (m Match) note(n *Node) string {
	switch {
	case len(m.Rivals) > 0:
		return fmt.Sprintf("kubelet port %d; ambiguous: shared by %d nodes", n.KubeletPort, len(m.Rivals))
	case m.Node == nil || m.Node.Name != n.Name:
		return "outranked by " + m.owner()
	}
	return fmt.Sprintf("kubelet port %d", n.KubeletPort)
}

func (x *Index) appendPod(entries []Entry, p *Pod) []Entry {
	base := Entry{Object: p.Namespace + "/" + p.Name, Node: p.Node}
	if p.Terminating {
		base.Note = "terminating"
	}
	for _, ip := range p.OwnIPs() {
		e := base
		e.Address, e.Kind, e.ip = ip.String(), EntryPod, ip
		if err := x.checkPodIP(p, ip); err != nil {
			e.Note = "refused: " + err.Error()
		} else if m := x.Lookup(netip.AddrPortFrom(ip, 0)); m.Pod == nil || m.Pod.UID != p.UID {
			e.Note = "outranked by " + m.owner()
		}
		entries = append(entries, e)
	}
	for _, port := range p.hostPorts {
		e := base
		e.Kind, e.ip = EntryHostPort, port.Addr()
		if n := x.Node(p.Node); n != nil && !e.ip.IsValid() {
			e.ip = n.IP()
		}
		if e.Address = netip.AddrPortFrom(e.ip, port.Port()).String(); !e.ip.IsValid() {
			e.Address = fmt.Sprintf("%s:%d", p.Node, port.Port())
		}
		entries = append(entries, e)
	}
	return entries
}

func (x *Index) appendService(entries []Entry, s *Service) []Entry {
	for _, ip := range s.IPs {
		for _, port := range s.Ports {
			usable, others := x.Endpoints(Match{Kind: sdk.KindService, IP: ip, Service: s, PortName: port.Name})
			entries = append(entries, Entry{
				Address: netip.AddrPortFrom(ip, port.Number).String(),
				Kind:    EntryService,
				Object:  s.Namespace + "/" + s.Name,
				Note:    fmt.Sprintf("%d of %d endpoints ready", len(usable), len(usable)+others),
				ip:      ip,
			})
		}
	}
	return entries
}

func (m Match) owner() string {
	switch {
	case m.Service != nil:
		return "service " + m.Service.Namespace + "/" + m.Service.Name
	case m.Kind == sdk.KindPod:
		return "pod " + m.Pod.Namespace + "/" + m.Pod.Name
	case m.Node != nil:
		return "node " + m.Node.Name
	case len(m.Rivals) > 0:
		return "nodes " + NameSome(m.Rivals)
	}
	return "a change made while listing"
}

// Size counts the objects in the index.
type Size struct{ Nodes, Pods, Services, EndpointSlices int }

// Size returns how much the index holds.
func (x *Index) Size() Size {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return Size{len(x.nodes), len(x.pods), len(x.services), len(x.slices)}
}

// A Clash is an address that is the first of one node, and so the one that the
// API server dials, and that another node claims too.
type Clash struct {
	IP    netip.Addr
	Nodes []*Node
}

// Clashes returns every clash, in the order of their addresses.
func (x *Index) Clashes() []Clash {
	var clashes []Clash
	x.mu.RLock()
	for ip := range x.nodeIPs {
		if owners := x.nodesAt(ip); len(owners) > 1 && slices.ContainsFunc(owners, func(n *Node) bool { return n.IP() == ip }) {
			clashes = append(clashes, Clash{ip, owners})
		}
	}
	x.mu.RUnlock()
	slices.SortFunc(clashes, func(a, b Clash) int { return a.IP.Compare(b.IP) })
	return clashes
}
