package podnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/vishvananda/netlink"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/peers"
)

const (
	// repairEvery bounds the harm of a firewall reload or a link that went down and lost its routes.
	repairEvery = 30 * time.Second
	// minUpdateInterval gathers the changes of a busy cluster, and of servers that briefly disagree.
	minUpdateInterval = 200 * time.Millisecond
	// serverWait is how long new pods wait for a server to confirm the pod CIDR that is on disk.
	serverWait = 5 * time.Second
)

// A Network keeps one node's part of the pod network.
type Network struct {
	Node                     string
	Backend                  Backend
	ClusterCIDR, ServiceCIDR []netip.Prefix
	// CNIFile is where the runtime reads its network from. Pods start only once it exists.
	CNIFile string
	// CNIBinDir is where the runtime finds its plugins, or empty if that is not known.
	CNIBinDir string
	// LeaseDir holds the pods' addresses, and should not outlast a reboot.
	LeaseDir string
	Follower *peers.Follower
	// Host may be nil, except with WireGuard.
	Host *Host
	Log  *slog.Logger
	// Report is told of each change of state: nil, or what is wrong.
	Report func(error)
}

// A view is the cluster as one server has told of it, or as the disk has it.
type view struct {
	peers map[string]peers.Peer
	// backend is empty if the server did not say.
	backend Backend
	// unconfirmed holds back new pods, since the node's pod CIDR may have changed while it was off.
	unconfirmed bool
}

// Run follows the cluster until ctx ends. It leaves links, routes and rules in place
// when it ends, so that pods notice a restart only with WireGuard, which runs in this process.
func (n *Network) Run(ctx context.Context) {
	updates := make(chan view)
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { n.follow(ctx, updates) })
	if n.Host != nil {
		defer n.Host.show(nil)
		if n.Backend != WireGuard {
			work.Go(func() { n.Host.watch(ctx) })
		}
	}
	overlay := wireGuard{network: n}
	defer overlay.close()

	repair := time.NewTicker(repairEvery)
	defer repair.Stop()
	var (
		current  view
		again    <-chan time.Time
		waited   <-chan time.Time
		delays   = &backoff.ExponentialBackOff{InitialInterval: time.Second, RandomizationFactor: 0.5, Multiplier: 1.5, MaxInterval: 5 * time.Second}
		hasRules bool
		rejoined time.Time
		last     string
	)
	if n.Host != nil {
		current = view{peers: n.Host.loadPeers(n.Node, n.Backend), unconfirmed: true}
		again, waited = time.After(0), time.After(serverWait)
	}
	for {
		select {
		case <-ctx.Done():
			return
		case current = <-updates:
		case <-again:
		case <-waited:
			current.unconfirmed = false
		case <-overlay.done():
			overlay.close()
		case <-repair.C:
			hasRules = false
		}
		if current.peers == nil {
			continue
		}
		self := current.peers[n.Node]
		// A deleted node's key stops working even if nothing else can be done now.
		overlay.setPeers(current.peers)
		err := n.checkSettings(self, current.backend)
		if err != nil && n.Host != nil && time.Since(rejoined) > repairEvery {
			rejoined = time.Now()
			n.Host.agent.Rejoin()
		}
		if err == nil && (len(self.PodCIDRs) == 0 || len(self.Addresses) == 0) {
			n.Report(errors.New("waiting for the cluster to give this node a pod CIDR"))
			last = ""
			continue
		}
		if err == nil && !hasRules {
			err = n.ensureRules(ctx)
			hasRules = err == nil
		}
		if err == nil {
			err = n.apply(self, current, &overlay)
		}
		if ctx.Err() != nil {
			return
		}
		n.Report(err)
		if err == nil {
			delays.Reset()
		} else {
			again = time.After(delays.NextBackOff())
		}
		state := fmt.Sprint(self.PodCIDRs, err)
		switch {
		case state == last:
		case err != nil:
			n.Log.Error("The pod network is incomplete", "error", err)
		default:
			n.Log.Info("The pod network is up", "backend", n.Backend, "pod_cidrs", self.PodCIDRs)
		}
		last = state
	}
}

func (n *Network) follow(ctx context.Context, updates chan<- view) {
	for ctx.Err() == nil {
		// The tunnel reports a lost server; the routes that we have stay good.
		all, err := retry.Until(ctx, retry.Policy{Pause: time.Second, MaxPause: 3 * time.Second}, func() (map[string]peers.Peer, error) {
			all, err := n.Follower.Next(ctx)
			if refusal, ok := errors.AsType[*join.Refusal](err); ok && n.Host != nil && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden) {
				_ = os.Remove(n.Host.peersFile) // a node that was put out keeps no map of the cluster
			}
			return all, err
		})
		if err != nil {
			return
		}
		select {
		case updates <- view{peers: all, backend: Backend(n.Follower.Backend())}:
		case <-ctx.Done():
		}
		if n.Host != nil {
			if err := n.Host.savePeers(all); err != nil {
				n.Log.Warn("Cannot store the list of nodes, so the pod network will need a server to start", "error", err)
			}
		}
		background.Pause(ctx, minUpdateInterval)
	}
}

// checkSettings finds what only joining again can mend.
func (n *Network) checkSettings(self peers.Peer, announced Backend) error {
	switch {
	case announced != "" && announced != n.Backend:
		return fmt.Errorf("the servers' flannel-backend has changed to %.40s; joining again to take it up", announced)
	case n.Backend == WireGuard && self.Name != "" && self.Key != n.Host.key.Public():
		return errors.New("the servers do not have this node's WireGuard key; joining again to send it")
	}
	return nil
}

func (n *Network) ensureRules(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, repairEvery)
	defer cancel()
	for _, cidr := range n.ClusterCIDR {
		if err := ensureRules(ctx, n.Backend, cidr); err != nil {
			return err
		}
	}
	return nil
}

// apply returns the first problem. A peer that cannot be routed holds up no other.
func (n *Network) apply(self peers.Peer, current view, overlay *wireGuard) error {
	mtu, err := podMTU(n.Backend, self)
	if err != nil {
		return err
	}
	for _, other := range []Backend{VXLAN, WireGuard} {
		if other != n.Backend {
			err = errors.Join(err, removeLink(other.link()))
		}
	}
	if err != nil {
		return err
	}
	var routes []netlink.Route
	var problems []error
	if n.Backend == WireGuard {
		if routes, err = overlay.ensure(self, current.peers, mtu); err != nil {
			return err
		}
		if err := overlay.redirectAPI(self); err != nil {
			problems = append(problems, err)
		}
	} else {
		var paths []path
		paths, problems = plan(n.Backend, self, current.peers)
		link := 0
		if n.Backend == VXLAN {
			if link, err = ensureVXLAN(self, mtu); err != nil {
				return err
			}
			problems = append(problems, syncNeighbours(paths, link)...)
		}
		routes = routesFor(paths, link)
		removeRedirect() // left by a run with WireGuard that was killed
	}
	problems = append(problems, syncRoutes(routes, self.PodCIDRs)...)
	if n.Host != nil {
		n.Host.show(&snapshot{backend: n.Backend, self: self, peers: current.peers, mesh: overlay.mesh})
	}
	if !current.unconfirmed {
		_, absent := exec.LookPath(filepath.Join(n.CNIBinDir, bandwidthPlugin))
		if err := writeCNI(n.CNIFile, n.LeaseDir, self.PodCIDRs, mtu, n.CNIBinDir != "" && absent == nil); err != nil {
			return err
		}
	}
	switch len(problems) {
	case 0:
		return nil
	case 1:
		return problems[0]
	}
	return fmt.Errorf("%w (and %d more)", problems[0], len(problems)-1)
}

// Remove deletes the pod network's routes and links, and the rules of pods and Services.
func Remove(ctx context.Context) error {
	removeRedirect()
	return errors.Join(append(syncRoutes(nil, bridgeNetworks()), removeLink(VXLANName), removeLink(WireGuardName), removeBridge(), removeRules(ctx))...)
}
