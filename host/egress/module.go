package egress

import (
	"fmt"
	"log/slog"
	"strings"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/unixsock"
	"github.com/postern-project/postern/sdk"
)

// Module provides the *Router, and the *Proxy on the egress socket. A step
// that dials through it needs startup.EgressListening.
var Module = fx.Module("egress",
	fx.Provide(provideAccessLog, NewTracker, provideRouter, provideProxy, adminRoutes, healthCheck),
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
	startup.Add(p.Lifecycle, startup.Step{Name: "open connections", Needs: startup.SupervisorListening, Gives: startup.RouterReady}).
		Append(fx.StopHook(p.Ledger.CloseAll))
	return NewRouter(Options{
		Log: p.Log, Index: p.Index, Synced: p.Runner.Synced(), Chain: p.Chain, Ledger: p.Ledger, Self: p.Self, Relays: p.Relays,
		Tunnels:        ServerTunnels{p.Tunnel},
		Network:        HostNetwork{},
		Mode:           func() sdk.Mode { return sdk.Mode(p.Live.Current().EgressSelectorMode) },
		KubeletsByName: prefersNames(p.Live.Current().KubeAPIServerArg),
	})
}

// prefersNames reports whether these arguments have the API server dial kubelets by name.
func prefersNames(apiServerArgs []string) (byName bool) {
	for _, arg := range apiServerArgs {
		if types, ok := strings.CutPrefix(strings.TrimLeft(arg, "-"), "kubelet-preferred-address-types="); ok {
			first, _, _ := strings.Cut(types, ",")
			byName = !strings.HasSuffix(first, "IP")
		}
	}
	return byName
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
		listener, err := unixsock.Listen(live.Current().EgressSocket)
		if err != nil {
			return fmt.Errorf("egress-socket: %w", err)
		}
		logMode(live.Current().EgressSelectorMode)
		proxy.Serve(listener)
		return nil
	}, proxy.Close))
	return proxy
}
