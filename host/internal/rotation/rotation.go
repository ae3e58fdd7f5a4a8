// Package rotation records in etcd how far a rotation of the CAs has got. The keys themselves are in the sealed identity.
package rotation

import (
	"context"
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/pki"
)

// State is zero in a cluster that has never begun a rotation.
type State struct {
	// Run names the command that drives the rotation. A later one takes over.
	Run string `json:"run"`
	// Server is the one that may restart its programs now.
	Server string `json:"server,omitempty"`
	// Nodes is the step that nodes are to take. Every server has taken it.
	Nodes pki.Step `json:"nodes"`
	// Done is the last step of the latest rotation that was finished.
	Done pki.Step `json:"done"`
}

// Record holds the State.
type Record struct{ stored *mirror.Map[State] }

// New returns a Record on the datastore's client.
func New(client *clientv3.Client, log *slog.Logger) Record {
	return Record{mirror.New[State](client, "/postern/ca-rotation", log)}
}

// Copy returns the copy in memory, to attach it and to follow its changes.
func (r Record) Copy() *mirror.Map[State] { return r.stored }

// Cached reads the copy.
func (r Record) Cached() mirror.Entry[State] { return r.stored.Cached("") }

// Fetch reads etcd itself.
func (r Record) Fetch(ctx context.Context) (mirror.Entry[State], error) {
	return r.stored.Fetch(ctx, "")
}

// Swap writes the State if it is still at revision.
func (r Record) Swap(ctx context.Context, revision int64, state State) error {
	return r.stored.Swap(ctx, "", revision, state)
}

// A Node is how far one node has got.
type Node struct {
	Name string
	Step pki.Step
	// Follows is false unless its agent is known to take part in rotations.
	Follows   bool
	Connected bool
}

// Nodes lists the nodes that have joined.
type Nodes interface{ List() []Node }
