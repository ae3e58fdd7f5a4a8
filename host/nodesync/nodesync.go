// Package nodesync is the servers' side of the node role. Nodes are less
// trusted than servers, so it is a server that completes each Node, tells
// agents where their peers' pods are, and installs the cluster's DNS.
package nodesync

import (
	"errors"
	"log/slog"
	"net/http"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/nodesync/internal/tolerate"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/supervisor"
)

// Joined knows the nodes that have joined. *join.Registry is one.
type Joined interface {
	Description(name string) (nodeinfo.Description, bool)
	IsServer(name string) bool
	OnChange(func(name string))
}

// Module provides its controllers and the route that agents follow their peers on.
var Module = fx.Module("nodesync",
	fx.Provide(
		func(cfg *config.Config) *peers.Table {
			table := peers.NewTable()
			table.Backend = cfg.FlannelBackend
			return table
		},
		peersRoute,
		func(joined *join.Registry, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: tolerate.Controller{Joined: joined, Log: log}}
		},
		provideAliasWriter,
		provideKubeletCA,
		func(cfg *config.Config, joined *join.Registry, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: Completer{Joined: joined, EmbeddedEtcd: len(cfg.DatastoreEndpoint) == 0, ExternalCloud: cfg.DisableCloudController, Log: log}}
		},
		func(cfg *config.Config, joined *join.Registry, table *peers.Table, index *routes.Index, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: Publisher{Joined: joined, ClusterCIDR: cfg.ClusterCIDR, ExternalIP: cfg.FlannelExternalIP, Table: table, Index: index, Log: log}}
		},
		func(cfg *config.Config, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: DNS{Config: cfg, Log: log}}
		},
	),
)

func peersRoute(gate *join.Gate, table *peers.Table) supervisor.Out {
	return supervisor.Out{Route: supervisor.Route{Pattern: "GET " + peers.Path, Handler: nodesOnly(gate, table)}}
}

// nodeGate says which node a request comes from. *join.Gate is one.
type nodeGate interface {
	Node(*http.Request) (string, error)
}

// nodesOnly keeps the gate's status: a datastore that is away is no fault of the node's certificate.
func nodesOnly(gate nodeGate, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := gate.Node(r); err != nil {
			status := http.StatusServiceUnavailable
			if refusal, ok := errors.AsType[*join.Refusal](err); ok {
				status = refusal.Status
			}
			http.Error(w, err.Error(), status)
			return
		}
		next.ServeHTTP(w, r)
	})
}
