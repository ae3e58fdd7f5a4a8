// Package metricsapi serves metrics.k8s.io, which kubectl top and the autoscaler read.
// Each server answers its own API server, and asks a kubelet only when a client asks about it.
package metricsapi

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
)

// address is where the API server asks the egress socket for this API. It is the
// dummy address of RFC 7600, so it is nobody's, and no packet carries it.
const address = "192.0.0.8"

// APIServer is how the API server on this machine is set up.
type APIServer struct {
	// ProxyCertFile is the certificate that it shows to aggregated APIs.
	ProxyCertFile string
	// KubeletCertFile and KubeletKeyFile are what it shows to kubelets.
	KubeletCertFile, KubeletKeyFile string
	// KubeletCAFiles is empty if it accepts any kubelet's certificate.
	KubeletCAFiles []string
	// DialsEndpoints is its enable-aggregator-routing.
	DialsEndpoints bool
	// OwnEgress is set if its connections may not come to the egress socket.
	OwnEgress bool
}

// Servers knows the live servers, of any release.
type Servers interface {
	Self() string
	Live() []string
}

// Module serves the API, and keeps it registered for as long as every server does.
var Module = fx.Module("metricsapi",
	fx.Provide(
		newRegistrar, provideCache,
		func(r *registrar) controllers.Out { return controllers.Out{Controller: r} },
		func(r *registrar, c *cache) health.Out {
			return health.Out{Check: health.Check{Name: "addons", Report: func(ctx context.Context) []health.Item { return r.report(ctx, c.failures()) }}}
		},
	),
	fx.Invoke(serve),
)

func provideCache(apiServer APIServer, router *egress.Router, index *routes.Index, agents *tunnel.Server, live *config.Live) *cache {
	return newCache(newKubelets(apiServer, router, index).read, func(node *routes.Node) (time.Duration, error) {
		agent, connected := agents.Agent(node.Name)
		switch {
		case node.Silent:
			return 0, errSilent
		case (!connected || agent.Late) && live.Current().EgressSelectorMode != config.ModeDisabled:
			return 0, errCutOff
		}
		return agent.RTT, nil
	})
}

type serveParams struct {
	fx.In

	Lifecycle   fx.Lifecycle
	APIServer   APIServer
	Keeper      *pki.Keeper
	Authorities *pki.Authorities
	Proxy       *egress.Proxy
	Index       *routes.Index
	Runner      *controllers.Runner
	Cache       *cache
	Log         *slog.Logger
}

// serve runs even where the API is disabled, since another server may not have unregistered it yet.
func serve(p serveParams) error {
	leaf, err := p.Keeper.Ensure("serving-metrics-api", p.Authorities.Server, pki.Spec{CommonName: serviceName, Hosts: []string{serviceName + "." + namespace + ".svc"}, Server: true})
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:           api{index: p.Index, synced: p.Runner.Synced(), cache: p.Cache}.handler(),
		TLSConfig:         servingTLS(leaf, p.APIServer.ProxyCertFile),
		ReadHeaderTimeout: 10 * time.Second,
		ErrorLog:          slog.NewLogLogger(p.Log.Handler(), slog.LevelDebug),
	}
	listener := p.Proxy.Listen(net.JoinHostPort(address, "443"))
	startup.Add(p.Lifecycle, startup.Step{Name: "metrics API", Needs: startup.EgressListening, Gives: startup.APIServerConfigured}).
		Append(background.Hook(func(ctx context.Context) {
			context.AfterFunc(ctx, func() { _ = server.Close() })
			_ = server.ServeTLS(listener, "", "") // it ends only by Close
		}))
	return nil
}
