// Package admit holds the records of the nodes that have joined, and decides who may have a name.
package admit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/internal/denylist"
	"github.com/postern-project/postern/host/internal/rotation"
	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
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
	// Epoch is that of the name's latest revocation when the record was made. A later one voids the record.
	Epoch string `json:"epoch,omitempty"`
	// JoinedWith is the Claim.TokenID of its latest join by token. It and Joined are zero in an older server's record.
	JoinedWith string    `json:"joinedWith,omitempty"`
	Joined     time.Time `json:"joined,omitzero"`
	// TokenSerial is that of the server token or the agent token at that join.
	TokenSerial int64 `json:"tokenSerial,omitempty"`
	// CAStep is how far the node has got in rotations of the CAs, and FollowsCAs whether its agent takes part in them.
	CAStep     pki.Step `json:"caStep,omitempty"`
	FollowsCAs bool     `json:"followsCAs,omitempty"`
}

// Registry holds the nodes that have joined.
type Registry struct {
	Records  *mirror.Map[Record]
	Revoked  *denylist.List
	Rotation rotation.Record
	// Serials is nil where tokens never change.
	Serials SerialSource
}

// NewRegistry returns a Registry on the datastore's client.
func NewRegistry(client *clientv3.Client, log *slog.Logger) *Registry {
	return &Registry{Records: mirror.New[Record](client, "/postern/nodes/", log), Revoked: denylist.New(client, log), Rotation: rotation.New(client, log)}
}

// A Claim asks for a name.
type Claim struct {
	Node     nodeinfo.Description
	Password string
	// Server asks to be taken for a server's own node.
	Server bool
	// CAStep is nil from an agent that cannot follow a rotation. ClusterStep is the one that nodes should be at.
	CAStep      *pki.Step
	ClusterStep pki.Step
	// The rest is what the request has proved: a certificate's record, or else a token.
	NodeID, TokenID string
	ServerToken     bool
	// OldCA is set if the certificate is from a CA that was replaced, and whose key may have leaked.
	OldCA bool
}

// The TokenID of the two configured tokens.
const (
	ServerToken = "server token"
	AgentToken  = "agent token"
)

// Denied is a Claim that is refused, with an HTTP status.
type Denied struct {
	Status  int
	Message string
}

func (d *Denied) Error() string { return d.Message }

func deny(status int, format string, args ...any) error {
	return &Denied{status, fmt.Sprintf(format, args...)}
}

// Holds reports whether the node's record has that ID.
func (r *Registry) Holds(ctx context.Context, name, id string) (bool, error) {
	fits := func(entry mirror.Entry[Record], revoked mirror.Entry[denylist.Entry]) bool {
		return entry.Value.ID == id && current(entry, revoked).Exists()
	}
	if fits(r.Records.Cached(name), r.Revoked.Cached(name)) {
		return true, nil
	}
	// The node may have joined a moment ago, here or through another server.
	entry, revoked, err := r.fetch(ctx, name)
	return fits(entry, revoked), err
}

func (r *Registry) fetch(ctx context.Context, name string) (entry mirror.Entry[Record], revoked mirror.Entry[denylist.Entry], err error) {
	if entry, err = r.Records.Fetch(ctx, name); err == nil {
		revoked, err = r.Revoked.Fetch(ctx, name)
	}
	return entry, revoked, err
}

// current takes a record from before the name's revocation for none, so that one write revokes a node.
func current(entry mirror.Entry[Record], revoked mirror.Entry[denylist.Entry]) mirror.Entry[Record] {
	if revoked.Exists() && revoked.Value.Epoch != entry.Value.Epoch {
		return mirror.Entry[Record]{}
	}
	return entry
}

// Admit stores the node's record, and returns it. It calls spend before a join by token that it will grant.
func (r *Registry) Admit(ctx context.Context, request Claim, spend func() error) (Record, error) {
	name, password := request.Node.Name, proof.Hash(request.Password)
	for {
		stored, revoked, err := r.fetch(ctx, name)
		if err != nil {
			return Record{}, err
		}
		for _, entry := range append(r.Revoked.Values(), revoked.Value) {
			if slices.Contains(entry.PasswordHashes, password) {
				return Record{}, deny(http.StatusForbidden, "this machine was revoked as node %s; to use it again, delete its data directory and join with a valid token", entry.Name)
			}
		}
		old := current(stored, revoked)
		if !stored.Exists() && r.Records.Len() >= MaxNodes {
			return Record{}, deny(http.StatusForbidden, "the cluster is at its limit of %d nodes; delete the Nodes that are gone", MaxNodes)
		}
		next, err := nextRecord(old, request)
		if err == nil && request.NodeID == "" {
			err = spend()
		}
		if err != nil {
			return Record{}, err
		}
		if next.ID != old.Value.ID {
			next.Epoch, next.Joined = revoked.Value.Epoch, time.Now().UTC()
		}
		if request.TokenID != "" {
			next.JoinedWith, next.TokenSerial = request.TokenID, r.TokenSerial(request.TokenID)
		}
		if was := old.Value; was.ID == next.ID && was.Server == next.Server && was.JoinedWith == next.JoinedWith && was.TokenSerial == next.TokenSerial &&
			was.CAStep == next.CAStep && was.FollowsCAs == next.FollowsCAs && was.Node.Equal(next.Node) {
			return next, nil
		}
		if err := r.Records.Swap(ctx, name, stored.Revision, next); !errors.Is(err, mirror.ErrChanged) {
			return next, err
		}
	}
}

// nextRecord decides whether a request may have the name, and what its record becomes.
func nextRecord(old mirror.Entry[Record], request Claim) (Record, error) {
	name, next := request.Node.Name, old.Value
	asServer := request.Server && request.ServerToken
	switch {
	case request.NodeID != "":
		if next.ID != request.NodeID {
			return Record{}, deny(http.StatusUnauthorized, "the certificate is not that of node %s, which must join by token", name)
		}
		// A snapshot holds the record's ID, but only a hash of the password.
		if request.OldCA && !token.Equal(proof.Hash(request.Password), next.PasswordHash) {
			return Record{}, deny(http.StatusUnauthorized, "the certificate of node %s is from a CA that was replaced, and agent/node-password is not the one that it joined with; delete its Node, and join by token", name)
		}
		asServer = request.Server && next.Server
	case old.Exists() && token.Equal(proof.Hash(request.Password), next.PasswordHash):
	// A server that was rebuilt from a snapshot has lost its password, and its token holds every key anyway.
	case !old.Exists() || (asServer && next.Server):
		next.ID, next.PasswordHash = token.NewPassword(), proof.Hash(request.Password)
	default:
		cure := "kubectl delete node"
		if next.NodeUID == "" {
			cure = "postern node revoke" // there is no Node to delete
		}
		return Record{}, deny(http.StatusForbidden, "the node name %s belongs to another machine, which joined with another node password; set a different node-name, or free this one with: %s %[1]s", name, cure)
	}
	next.Node, next.Server = request.Node, asServer
	if next.FollowsCAs = request.CAStep != nil; next.FollowsCAs {
		// It may bring a later step from another cluster, or from before a restore.
		next.CAStep = min(*request.CAStep, request.ClusterStep)
	} else if request.NodeID == "" {
		next.CAStep = request.ClusterStep // such an agent fetches the CAs only with a token
	}
	return next, nil
}
