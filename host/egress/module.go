package egress

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/unixsock"
	"github.com/postern-project/postern/sdk"
)

// Module provides the *Router, and the *Proxy on the egress sockets. A step
// that dials through it needs startup.EgressListening.
var Module = fx.Module("egress",
	fx.Provide(provideAccessLog, NewTracker, provideRouter, provideProxy, adminRoutes, healthCheck, webhookCheck),
	fx.Invoke(func(*Proxy) {}),
)

func provideAccessLog(lc fx.Lifecycle, log *slog.Logger, live *config.Live) (access *AccessLog, err error) {
	if path := live.Current().AccessLog; path != "" {
		if access, err = OpenAccessLog(log, path); err == nil {
			live.OnChange(func(*config.Config) { access.Reopen() })
			startup.Add(lc, startup.Step{Name: "access log", Gives: startup.RouterReady}).Append(background.Hook(access.Run))
		}
	}
	return access, err
}

type routerParams struct {
	fx.In

	Lifecycle fx.Lifecycle
	Log       *slog.Logger
	Live      *config.Live
	Index     *routes.Index
	Runner    *controllers.Runner
	Chain     *policy.Chain
	Tunnel    *tunnel.Server
	Ledger    *Tracker
	Self      Self
	Relays    Relays `optional:"true"`
}

func provideRouter(p routerParams) *Router {
	cfg := p.Live.Current()
	preferred := routes.PreferredAddressType(cfg)
	r := NewRouter(Options{
		Log: p.Log, Index: p.Index, Synced: p.Runner.Synced(), Chain: p.Chain, Ledger: p.Ledger, Self: p.Self, Relays: p.Relays,
		Tunnels:        ServerTunnels{p.Tunnel},
		Network:        HostNetwork{},
		Mode:           func() sdk.Mode { return sdk.Mode(p.Live.Current().EgressSelectorMode) },
		KubeletsByName: !strings.HasSuffix(string(preferred), "IP"),
	})
	r.byAlias, r.useProxy, r.clusterDomain = preferred == routes.AliasAddressType, !cfg.Attached(), cfg.ClusterDomain
	lc := startup.Add(p.Lifecycle, startup.Step{Name: "open connections", Needs: startup.SupervisorListening, Gives: startup.RouterReady})
	lc.Append(fx.StopHook(p.Ledger.CloseAll))
	lc.Append(background.Hook(r.followPolicies))
	return r
}

func webhookCheck(cfg *config.Config, index *routes.Index, client kubernetes.Interface) health.Out {
	byEndpoint, _ := strconv.ParseBool(cmdline.Parse(cfg.KubeAPIServerArg).Value("enable-aggregator-routing"))
	return health.Out{Check: health.Check{Name: "routing", Report: func(ctx context.Context) []health.Item {
		if byEndpoint || cfg.Attached() {
			return nil
		}
		return headlessWebhooks(ctx, index, client)
	}}}
}

func provideProxy(lc fx.Lifecycle, log *slog.Logger, live *config.Live, router *Router) *Proxy {
	proxy := NewProxy(router)
	mode := live.Current().EgressSelectorMode
	logMode := func(mode config.Mode) { log.Info(fmt.Sprintf("Tunnel server egress proxy mode: %s", mode)) }
	live.OnChange(func(cfg *config.Config) {
		if cfg.EgressSelectorMode != mode {
			mode = cfg.EgressSelectorMode
			logMode(mode)
		}
	})
	lc = startup.Add(lc, startup.Step{Name: "egress socket", Needs: startup.RouterReady, Gives: startup.EgressListening})
	lc.Append(fx.StartStopHook(func() error {
		cluster, err := unixsock.Listen(live.Current().EgressSocket)
		if err != nil {
			return fmt.Errorf("egress-socket: %w", err)
		}
		controlPlane, err := unixsock.Listen(live.Current().EgressControlPlaneSocket)
		if err != nil {
			_ = cluster.Close()
			return fmt.Errorf("egress-controlplane-socket: %w", err)
		}
		logMode(live.Current().EgressSelectorMode)
		proxy.ServeCaller(cluster, sdk.CallerCluster)
		proxy.ServeCaller(controlPlane, sdk.CallerControlPlane)
		return nil
	}, proxy.Close))
	return proxy
}
