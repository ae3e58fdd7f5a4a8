package podnet

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet/internal/mesh"
)

// wireGuard is what a Network runs for that backend.
type wireGuard struct {
	network *Network
	// mesh is nil until it is needed, and was opened for mtu and podCIDRs.
	mesh     *mesh.Mesh
	mtu      int
	podCIDRs []netip.Prefix
	api      *apiRedirect // nil until the mesh is up
}

// ensure returns the routes into the mesh. There is one for the whole cluster,
// so that no packet for a pod, known or not, can leave by the default route.
func (w *wireGuard) ensure(self peers.Peer, all map[string]peers.Peer, mtu int) (routes []netlink.Route, err error) {
	n := w.network
	if mtu != w.mtu || !slices.Equal(self.PodCIDRs, w.podCIDRs) {
		w.close()
	}
	if w.mesh == nil {
		w.mesh, err = mesh.Open(mesh.Options{
			Link: WireGuardName, MTU: mtu, Key: n.Host.key, PodCIDRs: self.PodCIDRs, Internal: slices.Concat(n.ClusterCIDR, n.ServiceCIDR),
			Servers: n.Host.agent, Metrics: n.Host.metrics, Log: n.Log,
		})
		if err != nil {
			return nil, err
		}
		w.mtu, w.podCIDRs = mtu, self.PodCIDRs
		w.mesh.SetPeers(all)
	}
	link, err := netlink.LinkByName(WireGuardName)
	if err != nil {
		return nil, fmt.Errorf("find link %s: %w", WireGuardName, err)
	}
	for _, cidr := range n.ClusterCIDR {
		route := newRoute(cidr)
		route.LinkIndex = link.Attrs().Index
		routes = append(routes, route)
	}
	return routes, raise(link, self)
}

func (w *wireGuard) setPeers(all map[string]peers.Peer) {
	if w.mesh != nil {
		w.mesh.SetPeers(all)
	}
}

func (w *wireGuard) redirectAPI(self peers.Peer) (err error) {
	n := w.network
	for _, cidr := range self.PodCIDRs {
		if len(n.ServiceCIDR) == 0 || cidr.Addr().Is4() != n.ServiceCIDR[0].Addr().Is4() {
			continue
		}
		if w.api == nil {
			w.api, err = listenForAPI(gateway(cidr), n.Host.agent.LocalAPI(), n.Log)
		}
		if err == nil {
			err = w.api.ensureRule(n.ServiceCIDR[0].Masked().Addr().Next())
		}
		if err != nil {
			return fmt.Errorf("pods reach the API only if they can reach a server's own address: %w", err)
		}
	}
	return nil
}

// done is closed if the mesh has stopped by itself.
func (w *wireGuard) done() <-chan struct{} {
	if w.mesh == nil {
		return nil
	}
	return w.mesh.Done()
}

func (w *wireGuard) close() {
	if w.api != nil {
		w.api.close()
	}
	if w.mesh != nil {
		w.mesh.Close()
	}
	w.mesh, w.api = nil, nil
}
