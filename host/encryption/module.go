// Package encryption keeps Secrets encrypted in etcd, and turns that on or off, or changes the key, on a running cluster.
package encryption

import (
	"context"
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/scrub"
	"github.com/postern-project/postern/host/internal/startup"
)

// The admin socket's routes. ChangePath takes an Action, and streams a bootstrap.Progress for each step.
const (
	StatusPath = "/v1/secrets-encrypt"
	ChangePath = "/v1/secrets-encrypt/change"
)

const topic rollout.Topic = "encrypting Secrets"

// Module is the server's side of postern secrets-encrypt.
var Module = fx.Module("encryption", fx.Provide(provide))

type cluster struct {
	fx.In

	Config   *config.Config
	Dir      datadir.Dir
	Identity *bootstrap.Live
	Servers  *rollout.Servers
	Store    *datastore.Store
	Etcd     *clientv3.Client
	API      kubernetes.Interface
	Scrubber *scrub.Scrubber
	Log      *slog.Logger
}

func provide(lc fx.Lifecycle, c cluster) (admin.Outs, health.Out) {
	own := &apiServer{cluster: c, configured: make(chan struct{})}
	c.Identity.Follow(topic, own)
	startup.Add(lc, startup.Step{Name: "keys for Secrets", Needs: startup.DatastoreUp, Gives: startup.APIServerConfigured}).Append(fx.StartHook(own.configure))
	if c.Config.SecretsEncryption {
		startup.Add(lc, startup.Step{Name: "secrets-encryption", Needs: startup.APIServerReady}).Append(background.Hook(c.enableAsConfigured))
	}
	return admin.Outs{Routes: []admin.Route{
		admin.JSON(StatusPath, func(ctx context.Context, _ struct{}) (Status, error) { return c.status(ctx) }),
		admin.Stream(ChangePath, func(ctx context.Context, action Action, send func(bootstrap.Progress) error) error {
			return c.run(ctx, action, func(message string) {
				c.Log.Info(message)
				_ = send(bootstrap.Progress{Message: message}) // ctx ends if the command has gone
			})
		}),
	}}, health.Out{Check: health.Check{Name: "secrets", Report: c.report}}
}
