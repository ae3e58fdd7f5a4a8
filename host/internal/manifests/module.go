// Package manifests applies the files in server/manifests. Each server applies its own folder, under a lock
// of the cluster, and a record in etcd says which copy of a file is in force and which objects it made.
package manifests

import (
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"
	"k8s.io/client-go/dynamic"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/mirror"
)

// Servers knows the live servers.
type Servers interface {
	Self() string
	Live() []string
}

// Module provides the controller, and a line in postern status for each file.
var Module = fx.Module("manifests", fx.Provide(
	func(cfg *config.Config, dir datadir.Dir, etcd *clientv3.Client, objects *dynamic.DynamicClient, servers Servers, log *slog.Logger) *controller {
		return &controller{
			dir: dir.Path("server", "manifests"), disable: cfg.Disable, servers: servers, log: log,
			etcd: etcd, stored: mirror.New[record](etcd, recordPrefix, log), api: api{objects: objects},
		}
	},
	func(c *controller) controllers.Out { return controllers.Out{Controller: c} },
	func(c *controller) health.Out {
		return health.Out{Check: health.Check{Name: "manifests", Report: c.report}}
	},
))
