// Package roster knows which servers are alive, and tells agents and pods.
package roster

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/controlplane"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
)

// Roster lists each server for as long as it renews a lease in etcd.
type Roster struct {
	self    join.Server
	client  *clientv3.Client
	servers *mirror.Map[join.Server]
}

// New returns a Roster that does not list this server until Run.
func New(client *clientv3.Client, node nodeinfo.Description, ports controlplane.Ports, log *slog.Logger) *Roster {
	self := join.Server{ID: node.Name, Supervisor: ports.Public(ports.Supervisor), API: ports.Public(ports.API)}
	// An advertise-address is the operator's word on the only way in; an external IP is not.
	if slices.Contains(node.ExternalIPs, ports.Advertised) {
		own := append([]netip.Addr{ports.Bind}, node.InternalIPs...)
		if i := slices.IndexFunc(own, netip.Addr.IsGlobalUnicast); i >= 0 && own[i] != ports.Advertised {
			self.Internal = own[i]
		}
	}
	return &Roster{
		self: self, client: client, servers: mirror.New[join.Server](client, datastore.ServersPrefix, log),
	}
}

// Self returns this server.
func (r *Roster) Self() join.Server { return r.self }

// Live returns the live servers. This one is always among them: it may have lost etcd, but it can still route.
func (r *Roster) Live() []join.Server {
	others := slices.DeleteFunc(r.servers.Values(), func(s join.Server) bool { return s.ID == r.self.ID })
	at, _ := slices.BinarySearchFunc(others, r.self, join.Server.Compare)
	return slices.Insert(others, at, r.self)
}

// Run keeps this server listed until ctx ends.
func (r *Roster) Run(ctx context.Context) {
	// The datastore's own checks report why a lease cannot be held.
	_ = retry.Do(ctx, retry.Policy{Pause: time.Second}, func() error { return r.hold(ctx) })
}

func (r *Roster) hold(ctx context.Context) error {
	lease, err := etcdlease.Hold(ctx, r.client)
	if err != nil {
		return err
	}
	defer lease.Close()
	if err := r.servers.Put(ctx, r.self.ID, r.self, clientv3.WithLease(lease.Lease())); err != nil {
		return err
	}
	<-lease.Done()
	return etcdlease.ErrLost
}
