package podnet

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet/internal/mesh"
)

const (
	echoTimeout = 4 * time.Second
	// maxNamed bounds the unreachable peers that status lists one by one.
	maxNamed = 20
)

// Ping sends one ICMP echo request over the pod network, the way that a pod's packet goes.
func (h *Host) Ping(ctx context.Context, request PingRequest) (Pong, error) {
	s := h.shown.Load()
	if s == nil {
		return Pong{}, errors.New("this node's pod network is not up, or flannel-backend is none; see postern status")
	}
	peer, known := s.peers[request.Node]
	switch {
	case !known:
		return Pong{}, fmt.Errorf("no node %.80q is on the pod network; kubectl get nodes lists the names", request.Node)
	case peer.Name == s.self.Name:
		return Pong{}, fmt.Errorf("%s is this node; name another", peer.Name)
	}
	if s.mesh != nil && !s.pathTo(peer).Works() && peer.Key != (wgkey.Public{}) {
		_, _ = s.echo(ctx, peer) // this one waits for the peer to be set up
	}
	pong := Pong{Node: peer.Name, Backend: s.backend, Path: Direct}
	var err error
	if pong.RoundTrip, err = s.echo(ctx, peer); err != nil && s.mesh != nil && s.pathTo(peer).Works() {
		// If the path has just stopped, by the end of this one it has been given up.
		pong.RoundTrip, err = s.echo(ctx, peer)
	}
	if h.watched.note(peer.Name, err == nil, time.Now()); err != nil {
		return Pong{}, fmt.Errorf("%s %s", peer.Name, s.explain(peer))
	}
	if s.mesh == nil {
		pong.Address, _ = s.nextHop(peer)
	} else if path := s.pathTo(peer); path.Server != "" {
		pong.Path, pong.Server = Relayed, path.Server
	} else {
		pong.Address = path.Address.Addr()
	}
	return pong, nil
}

func (s *snapshot) pathTo(peer peers.Peer) mesh.Path {
	for _, state := range s.mesh.States() {
		if state.Node == peer.Name {
			return state.Path
		}
	}
	return mesh.Path{}
}

// nextHop returns the address that vxlan or host-gw sends a peer's packets to.
func (s *snapshot) nextHop(peer peers.Peer) (netip.Addr, error) {
	paths, problems := plan(s.backend, s.self, map[string]peers.Peer{peer.Name: peer})
	if len(paths) == 0 {
		return netip.Addr{}, append(problems, errors.New("it has no pod CIDR"))[0]
	}
	return paths[0].node, nil
}

func (s *snapshot) echo(ctx context.Context, peer peers.Peer) (time.Duration, error) {
	if len(peer.PodCIDRs) == 0 {
		return 0, errors.New("it has no pod CIDR")
	}
	to := gateway(peer.PodCIDRs[0])
	if s.mesh == nil {
		hop, err := s.nextHop(peer)
		if err != nil {
			return 0, err
		}
		if s.backend == HostGW {
			to = hop // the gateway address exists only once the node has run a pod
		}
	}
	return echo(ctx, to)
}

func echo(ctx context.Context, to netip.Addr) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, echoTimeout)
	defer cancel()
	network, request := "ip6:58", icmp.Message{Type: ipv6.ICMPTypeEchoRequest}
	if to.Is4() {
		network, request.Type = "ip4:1", ipv4.ICMPTypeEcho
	}
	conn, err := net.DialIP(network, nil, &net.IPAddr{IP: to.AsSlice()})
	if err != nil {
		return 0, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	mark := []byte(rand.Text())
	request.Body = &icmp.Echo{ID: int(mark[0])<<8 | int(mark[1]), Data: mark}
	packet, err := request.Marshal(nil)
	began := time.Now()
	if err == nil {
		_, err = conn.Write(packet)
	}
	for answer := make([]byte, 256); err == nil; {
		var size int
		if size, err = conn.Read(answer); bytes.HasSuffix(answer[:size], mark) {
			return time.Since(began), nil
		}
	}
	return 0, err
}

// explain says why a peer does not answer, and what to do, in words that follow its name.
func (s *snapshot) explain(peer peers.Peer) string {
	if s.mesh == nil {
		hop, err := s.nextHop(peer)
		switch {
		case err != nil:
			return "cannot be reached: " + err.Error()
		case s.backend == HostGW:
			return fmt.Sprintf("does not answer a ping at %s: check that it is on and on this network; if it is behind another NAT, set flannel-backend to %s", hop, WireGuard)
		}
		return fmt.Sprintf("does not answer over vxlan at %s: check that it is on and that UDP port %d is open both ways; if it is behind another NAT, set flannel-backend to %s", hop, vxlanPort, WireGuard)
	}
	relays := s.mesh.Relays()
	switch path := s.pathTo(peer); {
	case peer.Key == wgkey.Public{}:
		return fmt.Sprintf("has no WireGuard key, since its agent is too old for %s: upgrade postern there", WireGuard)
	case path.Works():
		return fmt.Sprintf("has a path (%s) but does not answer a ping: let its firewall accept what comes in on %s", path, WireGuardName)
	case len(relays) == 0:
		return fmt.Sprintf("does not answer on UDP port %d, and this node has no server to relay: check this node's link to the servers", mesh.Port)
	}
	return fmt.Sprintf("answers neither on UDP port %d nor through the relay on %s: check that it is on, and run postern status there", mesh.Port, strings.Join(relays, ", "))
}

// watch asks the peers that are due, since vxlan and host-gw do not notice one that is gone.
func (h *Host) watch(ctx context.Context) {
	defer h.watched.next(nil, time.Now())
	for background.Pause(ctx, watchEvery) {
		if s := h.shown.Load(); s != nil {
			var asking sync.WaitGroup
			for _, name := range h.watched.next(s.others(), time.Now()) {
				asking.Go(func() {
					_, err := s.echo(ctx, s.peers[name])
					h.watched.note(name, err == nil, time.Now())
				})
			}
			asking.Wait()
		}
	}
}

func (s *snapshot) others() []string {
	return slices.DeleteFunc(slices.Collect(maps.Keys(s.peers)), func(name string) bool { return name == s.self.Name })
}

func (h *Host) report(context.Context) []health.Item {
	s := h.shown.Load()
	if s == nil {
		return nil
	}
	summary := fmt.Sprintf("%d other nodes, over %s", len(s.peers)-1, s.backend)
	unreachable := slices.DeleteFunc(h.watched.unreachable(), func(name string) bool { return s.peers[name].Name == "" })
	if s.mesh != nil {
		direct, relayed := 0, 0
		for _, state := range s.mesh.States() {
			switch {
			case state.Unreachable:
				unreachable = append(unreachable, state.Node)
			case state.Path.Server != "":
				relayed++
			case state.Path.Works():
				direct++
			}
		}
		summary += fmt.Sprintf("; in use: %d direct, %d relayed", direct, relayed)
		for name, peer := range s.peers {
			if peer.Key == (wgkey.Public{}) {
				unreachable = append(unreachable, name)
			}
		}
	}
	items := []health.Item{{Name: "known", Healthy: true, Detail: summary}}
	slices.Sort(unreachable)
	for _, name := range unreachable[:min(len(unreachable), maxNamed)] {
		items = append(items, health.Item{Name: name, Detail: s.explain(s.peers[name])})
	}
	if more := len(unreachable) - maxNamed; more > 0 {
		items = append(items, health.Item{Name: "others", Detail: fmt.Sprintf("%d more cannot be reached", more)})
	}
	return items
}
