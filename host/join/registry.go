//go:build !tunnelonly

package join

import (
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/nodeinfo"
)

// MaxNodes bounds the records that tokens can put in the datastore.
const MaxNodes = admit.MaxNodes

// Registry holds the nodes that have joined.
type Registry struct{ nodes *admit.Registry }

// NewRegistry returns a Registry on the datastore's client.
func NewRegistry(client *clientv3.Client, log *slog.Logger) *Registry {
	return &Registry{admit.NewRegistry(client, log)}
}

// What a Registry needs to tell whether the token that a node joined with has been replaced.
type (
	TokenSerials = admit.TokenSerials
	SerialSource = admit.SerialSource
)

// Follow has each join record the serial of its token. Call it before the first.
func (r *Registry) Follow(source SerialSource) { r.nodes.Serials = source }

// Description returns what the node last said of itself, and whether it has joined.
func (r *Registry) Description(name string) (nodeinfo.Description, bool) {
	entry := r.nodes.Records.Cached(name)
	return entry.Value.Node, entry.Exists()
}

// IsServer reports whether the node is a server's own.
func (r *Registry) IsServer(name string) bool { return r.nodes.Records.Cached(name).Value.Server }

// OnChange has f called after a node has joined, changed or been dropped. It must not block.
func (r *Registry) OnChange(f func(name string)) { r.nodes.Records.OnChange(f) }
