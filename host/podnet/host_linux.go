package podnet

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet/internal/mesh"
)

// Module provides a node's Host, with its lines in postern status and the route of postern ping.
var Module = fx.Module("podnet", fx.Provide(
	NewHost,
	func(h *Host) health.Out { return health.Out{Check: health.Check{Name: "peers", Report: h.report}} },
	func(h *Host) admin.Out { return admin.Out{Route: admin.JSON(PingPath, h.Ping)} },
))

// A Host is what a node's pod network keeps for the life of the process, while
// a Network lasts only until the cluster's settings change.
type Host struct {
	agent     *agent.Link
	key       wgkey.Private
	peersFile string
	metrics   *mesh.Metrics
	// shown is nil while no Network is up.
	shown   atomic.Pointer[snapshot]
	watched watchList
}

// A snapshot is what a Network last applied.
type snapshot struct {
	backend Backend
	self    peers.Peer
	peers   map[string]peers.Peer
	mesh    *mesh.Mesh // nil unless the backend is WireGuard
}

// NewHost reads the node's WireGuard key.
func NewHost(link *agent.Link, dir datadir.Dir, metrics prometheus.Registerer) (*Host, error) {
	key, err := wgkey.Ensure(dir.Agent())
	if err != nil {
		return nil, err
	}
	h := &Host{agent: link, key: key, peersFile: dir.Path("agent", "peers.json"), metrics: mesh.NewMetrics()}
	return h, metrics.Register(h.metrics)
}

func (h *Host) show(s *snapshot) { h.shown.Store(s) }

func (h *Host) savePeers(all map[string]peers.Peer) error {
	text, err := json.Marshal(slices.SortedFunc(maps.Values(all), func(a, b peers.Peer) int { return strings.Compare(a.Name, b.Name) }))
	if old, _ := os.ReadFile(h.peersFile); err != nil || slices.Equal(old, text) {
		return err
	}
	return atomicfile.Write(h.peersFile, text, 0o600)
}

// loadPeers returns nil unless the file is whole, and lists the node with the key that the backend calls for.
func (h *Host) loadPeers(node string, backend Backend) map[string]peers.Peer {
	var stored []peers.Peer
	if text, err := os.ReadFile(h.peersFile); err != nil || json.Unmarshal(text, &stored) != nil {
		return nil
	}
	all := make(map[string]peers.Peer, len(stored))
	for _, p := range stored {
		all[p.Name] = p
	}
	var key wgkey.Public
	if backend == WireGuard {
		key = h.key.Public()
	}
	if self, listed := all[node]; !listed || self.Key != key {
		return nil
	}
	return all
}
