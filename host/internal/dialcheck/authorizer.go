// Package dialcheck limits what an agent dials, whatever a server asks.
package dialcheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
)

// refusalDelay is how long a refusal waits, since a server may hear of a pod before this node does.
const refusalDelay = 2 * time.Second

// Options configure an Authorizer.
type Options struct {
	Node  nodeinfo.Description
	Allow []config.AllowRule
	// Kubelet is where the kubelet is taken to listen until its Node says. The address may be invalid.
	Kubelet netip.AddrPort
	// InPod is set if this process may not share its node's network.
	InPod bool
	// Memory names a cache file that carries the node's addresses over a restart while the API server is down. It may be empty.
	Memory string
	Log    *slog.Logger
}

// Authorizer checks each destination against this node's own Node and pods, and dials it.
type Authorizer struct {
	Options

	mu      sync.RWMutex // guards the rest
	rules   rules
	changed chan struct{}   // closed and replaced at each change of the rules
	synced  <-chan struct{} // nil before Run

	informed func() // closes known, once
	known    chan struct{}
}

// New returns an Authorizer that admits only the kubelet and Allow until it learns more.
func New(options Options) *Authorizer {
	a := &Authorizer{Options: options, changed: make(chan struct{}), known: make(chan struct{}), rules: rules{
		allow: options.Allow, kubeletPort: options.Kubelet.Port(),
		nodeIPs: options.Node.IPs(), nodeNames: options.Node.Names(), pods: map[types.UID]*Pod{}, interfaces: interfaces(),
	}}
	a.informed = sync.OnceFunc(func() { close(a.known) })
	a.loadCache()
	return a
}

// Informed is closed once the node's pods are known, from the API server or from Memory.
func (a *Authorizer) Informed() <-chan struct{} { return a.known }

// Apply takes the mode and the cluster CIDRs from a server.
func (a *Authorizer) Apply(settings tunnel.Settings) {
	a.change(func(r *rules) { r.mode, r.clusterCIDRs = config.Mode(settings.Mode), settings.ClusterCIDRs })
}

func (a *Authorizer) change(edit func(*rules)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	edit(&a.rules)
	close(a.changed)
	a.changed = make(chan struct{})
}

// Dial connects to target, or fails with tunnel.ErrRefused.
func (a *Authorizer) Dial(ctx context.Context, target tunnel.Target) (net.Conn, error) {
	host, portText, err := net.SplitHostPort(target.Address)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil {
		return nil, fmt.Errorf("%w: it is not a host and a port", tunnel.ErrRefused)
	}
	var ips []netip.Addr
	if ip, err := netip.ParseAddr(host); err == nil {
		ips = []netip.Addr{ip}
	} else if !target.Kubelet {
		if ips, err = a.resolve(ctx, host); err != nil {
			return nil, err
		}
	}
	kubelet, allowed, err := a.await(ctx, target, ips, uint16(port))
	switch {
	case err != nil:
		return nil, err
	case kubelet:
		return a.dialKubelet(ctx, uint16(port))
	}
	return dialFirst(ctx, allowed)
}

// resolve looks a name up once, so that the address that is checked is the one dialled.
func (a *Authorizer) resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	a.mu.RLock()
	own, ips := slices.Contains(a.rules.nodeNames, name), a.rules.nodeIPs
	a.mu.RUnlock()
	if own && len(ips) > 0 {
		return ips[:1], nil
	}
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

// await returns what may be dialled, giving the rules a moment to catch up.
func (a *Authorizer) await(ctx context.Context, target tunnel.Target, ips []netip.Addr, port uint16) (kubelet bool, allowed []netip.AddrPort, err error) {
	var expired <-chan time.Time
	for {
		a.mu.RLock()
		r, changed, synced := a.rules, a.changed, a.synced
		// Servers differ while the mode is being changed, and the one that spoke last has no more say than the one that asks.
		r.mode = cmp.Or(config.Mode(target.Mode), r.mode)
		kubelet = target.Kubelet && port == r.kubeletPort
		for _, ip := range ips {
			dest := netip.AddrPortFrom(ip.Unmap().WithZone(""), port)
			if kubelet = kubelet || r.isKubelet(dest); r.allows(dest) {
				allowed = append(allowed, dest)
			}
		}
		scope, mayChange := r.scope(), target.Kubelet || r.mode.TakesPodTraffic()
		a.mu.RUnlock()
		if kubelet || len(allowed) > 0 {
			return kubelet, allowed, nil
		}
		if mayChange {
			expired = cmp.Or(expired, time.After(refusalDelay))
			select {
			case <-changed:
				continue
			case <-ctx.Done():
				return false, nil, ctx.Err()
			case <-expired:
			}
			select {
			case <-synced:
			default:
				scope += " (and it has not yet been able to list its pods)"
			}
		}
		return false, nil, fmt.Errorf("%w: it dials only %s; add the address to its egress-allow", tunnel.ErrRefused, scope)
	}
}

// dialKubelet finds the kubelet at an address of this machine, whichever one the server named.
func (a *Authorizer) dialKubelet(ctx context.Context, port uint16) (net.Conn, error) {
	first := netip.AddrPortFrom(cmp.Or(a.Kubelet.Addr(), a.nodeAddress()), port)
	conn, err := dialFirst(ctx, []netip.AddrPort{first})
	if err == nil {
		return conn, nil
	}
	// It may listen on one address only.
	var others []netip.AddrPort
	for _, prefix := range interfaces() {
		if !prefix.Addr().IsLinkLocalUnicast() && prefix.Addr() != first.Addr() {
			others = append(others, netip.AddrPortFrom(prefix.Addr(), port))
		}
	}
	if conn, otherErr := dialFirst(ctx, others); otherErr == nil {
		return conn, nil
	}
	return nil, fmt.Errorf("the kubelet listens on no address of its node: %w", err)
}

func interfaces() (own []netip.Prefix) {
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			own = append(own, prefix)
		}
	}
	return own
}

// nodeAddress is where this process finds its node.
func (a *Authorizer) nodeAddress() netip.Addr {
	a.mu.RLock()
	defer a.mu.RUnlock()
	if a.InPod && len(a.rules.nodeIPs) > 0 {
		return a.rules.nodeIPs[0]
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// dialFirst returns the first connection that opens, or else the first error.
func dialFirst(ctx context.Context, dests []netip.AddrPort) (net.Conn, error) {
	var first error
	for _, dest := range dests {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", dest.String())
		if err == nil {
			return conn, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(first, errors.New("no address to dial"))
}
