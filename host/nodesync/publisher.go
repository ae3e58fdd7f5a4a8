package nodesync

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/routes"
)

// Each change wakes every agent. These bound how often a cluster that is joining en masse does that.
const (
	publishEvery     = 250 * time.Millisecond
	answersPerSecond = 1000
)

// Publisher fills the table of peers. It runs on every server and writes
// nothing, so pod routes wait neither for an election nor for a webhook.
type Publisher struct {
	Joined      Joined
	ClusterCIDR []netip.Prefix
	Table       *peers.Table
	Log         *slog.Logger
	// ExternalIP is flannel-external-ip.
	ExternalIP bool
	// Index judges the nodes' addresses. It may be nil.
	Index *routes.Index
}

// Name implements controllers.Controller.
func (Publisher) Name() string { return "peer-publisher" }

// Register implements controllers.Controller.
func (p Publisher) Register(r *controllers.Registry) error {
	stale := make(chan struct{}, 1)
	markStale := func(string) { background.Wake(stale) }
	p.Joined.OnChange(markStale)
	// Most changes to a Node are heartbeats, which must not cost a pass over all of them.
	seen := map[string][]string{}
	err := r.Nodes(controllers.Handler[*corev1.Node]{
		Set: func(node *corev1.Node) {
			if !slices.Equal(seen[node.Name], node.Spec.PodCIDRs) {
				seen[node.Name] = node.Spec.PodCIDRs
				markStale(node.Name)
			}
		},
		Delete: func(node *corev1.Node) {
			delete(seen, node.Name)
			markStale(node.Name)
		},
	})
	if err != nil {
		return err
	}
	return r.Go(func(ctx context.Context) {
		var reported map[string]error
		keys := &keyCache{log: p.Log}
		for {
			nodes, _ := r.NodeLister().List(labels.Everything()) // a cache cannot fail
			admitted, refused := peers.Admit(p.ClusterCIDR, p.withBackendFields(p.claims(nodes), keys))
			p.Table.Replace(p.withoutRefusedAddresses(admitted, refused))
			for name, why := range refused {
				if reported[name] == nil {
					p.Log.Error("A node is left out of the pod network", "node", name, "cause", why)
				}
			}
			reported = refused
			background.Pause(ctx, max(publishEvery, time.Duration(len(admitted))*time.Second/answersPerSecond))
			select {
			case <-ctx.Done():
				return
			case <-stale:
			}
		}
	})
}

// withoutRefusedAddresses moves to refused each peer that would have nodes send to their own
// loopback or to a Service. One with a server's address stays: at its site, the address is its own.
func (p Publisher) withoutRefusedAddresses(admitted []peers.Peer, refused map[string]error) []peers.Peer {
	if p.Index == nil {
		return admitted
	}
	return slices.DeleteFunc(admitted, func(peer peers.Peer) bool {
		for _, ip := range peer.Addresses {
			if err := p.Index.CheckAddress(peer.Name, ip); err != nil && !errors.Is(err, routes.ErrServerAddress) {
				refused[peer.Name] = fmt.Errorf("its address %s is refused: %w; set another node-ip", ip, err)
			}
		}
		return refused[peer.Name] != nil
	})
}

func (p Publisher) claims(nodes []*corev1.Node) []peers.Claim {
	var claims []peers.Claim
	for _, node := range nodes {
		d, joined := p.Joined.Description(node.Name)
		claim := peers.Claim{Peer: peers.Peer{Name: node.Name, Addresses: d.PodNetworkAddresses()}, Created: node.CreationTimestamp.Time}
		for _, text := range node.Spec.PodCIDRs {
			if cidr, err := netip.ParsePrefix(text); err == nil {
				claim.PodCIDRs = append(claim.PodCIDRs, cidr)
			}
		}
		if joined && !d.TunnelOnly && len(claim.PodCIDRs) > 0 {
			claims = append(claims, claim)
		}
	}
	return claims
}
