package admit

import (
	"context"
	"errors"
	"log/slog"
	"net/http"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/join/internal/wire"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/token"
)

// MaxNodes bounds the records that tokens can put in the datastore.
const MaxNodes = 10000

// Record is what the cluster knows of a node that has joined. It lies in etcd
// beside the API server's keys, where no admission webhook can block it.
type Record struct {
	// ID is in the node's certificates, so they end with the record.
	ID           string               `json:"id"`
	PasswordHash string               `json:"passwordHash"`
	Node         nodeinfo.Description `json:"node"`
	Server       bool                 `json:"server,omitempty"`
	// NodeUID is empty until a Node of that name has been seen.
	NodeUID types.UID `json:"nodeUID,omitempty"`
}

// Registry holds the nodes that have joined.
type Registry struct{ records *mirror.Map[Record] }

// NewRegistry returns a Registry on the datastore's client.
func NewRegistry(client *clientv3.Client, log *slog.Logger) *Registry {
	return &Registry{mirror.New[Record](client, "/postern/nodes/", log)}
}

// Records gives the rest of package join the records themselves.
func Records(r *Registry) *mirror.Map[Record] { return r.records }

// Description returns what the node last said of itself, and whether it has joined.
func (r *Registry) Description(name string) (nodeinfo.Description, bool) {
	entry := r.records.Cached(name)
	return entry.Value.Node, entry.Exists()
}

// IsServer reports whether the node is a server's own.
func (r *Registry) IsServer(name string) bool { return r.records.Cached(name).Value.Server }

// OnChange has f called after a node has joined, changed or been dropped. It must not block.
func (r *Registry) OnChange(f func(name string)) { r.records.OnChange(f) }

// holds reports whether the node's record has that ID.
func (r *Registry) holds(ctx context.Context, name, id string) (bool, error) {
	if entry := r.records.Cached(name); entry.Exists() && entry.Value.ID == id {
		return true, nil
	}
	// The node may have joined a moment ago, here or through another server.
	entry, err := r.records.Fetch(ctx, name)
	return entry.Exists() && entry.Value.ID == id, err
}

// admit stores the node's record, and returns the ID for its certificates.
func (r *Registry) admit(ctx context.Context, request wire.Request, by credential) (string, error) {
	name := request.Node.Name
	for {
		old, err := r.records.Fetch(ctx, name)
		if err != nil {
			return "", err
		}
		if !old.Exists() && r.records.Len() >= MaxNodes {
			return "", wire.Refuse(http.StatusForbidden, "the cluster is at its limit of %d nodes; delete the Nodes that are gone", MaxNodes)
		}
		next, err := nextRecord(old, request, by)
		if err != nil {
			return "", err
		}
		if was := old.Value; was.ID == next.ID && was.Server == next.Server && was.Node.Equal(next.Node) {
			return next.ID, nil
		}
		if err := r.records.Swap(ctx, name, old.Revision, next); !errors.Is(err, mirror.ErrChanged) {
			return next.ID, err
		}
	}
}

// nextRecord decides whether a request may have the name, and what its record becomes.
func nextRecord(old mirror.Entry[Record], request wire.Request, by credential) (Record, error) {
	name, next := request.Node.Name, old.Value
	asServer := request.Server && by.serverToken
	switch {
	case by.nodeID != "":
		if next.ID != by.nodeID {
			return Record{}, wire.Refuse(http.StatusUnauthorized, "the certificate is not that of node %s, which must join by token", name)
		}
		asServer = request.Server && next.Server
	case old.Exists() && token.Equal(wire.Hash(request.Password), next.PasswordHash):
	// A server that was rebuilt from a snapshot has lost its password, and its token holds every key anyway.
	case !old.Exists() || (asServer && next.Server):
		next.ID, next.PasswordHash = token.NewPassword(), wire.Hash(request.Password)
	default:
		return Record{}, wire.Refuse(http.StatusForbidden, "the node name %s belongs to another machine, which joined with another node password; set a different node-name, or free this one with: kubectl delete node %[1]s", name)
	}
	next.Node, next.Server = request.Node, asServer
	return next, nil
}
