package podnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/peers"
)

const (
	// repairEvery bounds the harm of a firewall reload or a link that went down and lost its routes.
	repairEvery = 30 * time.Second
	// minUpdateInterval gathers the changes of a busy cluster, and of servers that briefly disagree.
	minUpdateInterval = 200 * time.Millisecond
)

// A Network keeps one node's part of the pod network.
type Network struct {
	Node        string
	Backend     Backend
	ClusterCIDR []netip.Prefix
	// CNIFile is where the runtime reads its network from. Pods start only once it exists.
	CNIFile string
	// LeaseDir holds the pods' addresses, and should not outlast a reboot.
	LeaseDir string
	Follower *peers.Follower
	Log      *slog.Logger
	// Report is told of each change of state: nil, or what is wrong.
	Report func(error)
}

// Run follows the cluster until ctx ends. It changes nothing before a server
// has answered and undoes nothing when it ends, so pods never notice a restart.
func (n *Network) Run(ctx context.Context) {
	updates := make(chan map[string]peers.Peer)
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { n.follow(ctx, updates) })

	repair := time.NewTicker(repairEvery)
	defer repair.Stop()
	var (
		all      map[string]peers.Peer
		retry    <-chan time.Time
		delays   = retryDelays()
		hasRules bool
		last     string
	)
	for {
		select {
		case <-ctx.Done():
			return
		case all = <-updates:
		case <-retry:
		case <-repair.C:
			hasRules = false
		}
		if all == nil {
			continue
		}
		self := all[n.Node]
		if len(self.PodCIDRs) == 0 || len(self.Addresses) == 0 {
			n.Report(errors.New("waiting for the cluster to give this node a pod CIDR"))
			last = ""
			continue
		}
		var err error
		if !hasRules {
			err = n.ensureRules(ctx)
			hasRules = err == nil
		}
		if err == nil {
			err = n.apply(self, all)
		}
		if ctx.Err() != nil {
			return
		}
		n.Report(err)
		if err == nil {
			delays.Reset()
		} else {
			retry = time.After(delays.NextBackOff())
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

func retryDelays() backoff.BackOff {
	return &backoff.ExponentialBackOff{InitialInterval: time.Second, RandomizationFactor: 0.5, Multiplier: 1.5, MaxInterval: 5 * time.Second}
}

func (n *Network) follow(ctx context.Context, updates chan<- map[string]peers.Peer) {
	next := func() (map[string]peers.Peer, error) { return n.Follower.Next(ctx) }
	// The tunnel reports a lost server; the routes that we have stay good.
	note := func(err error, _ time.Duration) {
		n.Log.Debug("Cannot follow the other nodes' pod networks", "error", err)
	}
	for ctx.Err() == nil {
		all, _ := backoff.Retry(ctx, next, backoff.WithBackOff(retryDelays()), backoff.WithMaxElapsedTime(0), backoff.WithNotify(note))
		select {
		case updates <- all:
			background.Pause(ctx, minUpdateInterval)
		case <-ctx.Done():
		}
	}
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
func (n *Network) apply(self peers.Peer, all map[string]peers.Peer) error {
	mtu, err := podMTU(n.Backend, self)
	if err != nil {
		return err
	}
	paths, problems := plan(n.Backend, self, all)
	overlay := 0
	if n.Backend == VXLAN {
		if overlay, err = ensureVXLAN(self, mtu); err == nil {
			problems = append(problems, syncNeighbours(paths, overlay)...)
		}
	} else {
		err = removeLink(VXLANName)
	}
	if err != nil {
		return err
	}
	problems = append(problems, syncRoutes(paths, overlay)...)
	if err := writeCNI(n.CNIFile, n.LeaseDir, self.PodCIDRs, mtu); err != nil {
		return err
	}
	switch len(problems) {
	case 0:
		return nil
	case 1:
		return problems[0]
	}
	return fmt.Errorf("%w (and %d more)", problems[0], len(problems)-1)
}

// Remove deletes the pod network's routes and links, and the iptables rules of pods and Services.
func Remove(ctx context.Context) error {
	return errors.Join(append(syncRoutes(nil, 0), removeLink(VXLANName), removeBridge(), removeRules(ctx))...)
}
