package controlplane

import (
	"context"
	"crypto/tls"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/firewall"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

// Preflight fails on a missing program or a port in use.
var Preflight = fx.Module("controlplane-preflight", fx.Provide(FindPrograms, NewPorts), fx.Invoke(func(Programs, Ports) {}))

// Module provides the API client, and launches the API server once the egress socket is open.
var Module = fx.Module("controlplane",
	addonAccess,
	caRotation,
	fx.Provide(New, (*ControlPlane).Client, supervisorOptions, openRoutes, check, newFirewallWatcher, firewallCheck),
	fx.Invoke(func(lc fx.Lifecycle, w *firewall.Watcher) {
		// Before the datastore, which would wait in silence for servers that cannot reach it.
		startup.Add(lc, startup.Step{Name: "firewall check", Gives: startup.Base}).Append(background.Hook(w.Run))
	}),
	fx.Invoke(func(lc fx.Lifecycle, _ *egress.Proxy, c *ControlPlane) {
		needs := startup.DatastoreUp | startup.APIServerConfigured | startup.SupervisorListening | startup.EgressListening
		startup.Add(lc, startup.Step{Name: "API server", Needs: needs, Gives: startup.APIServerLaunched}).Append(fx.StartStopHook(c.StartAPI, c.StopAPI))
	}, followRevocations),
)

// Components waits for the API server and launches the other programs.
var Components = fx.Module("controlplane-components", fx.Invoke(func(lc fx.Lifecycle, c *ControlPlane) {
	startup.Add(lc, startup.Step{Name: "controller manager and scheduler", Needs: startup.InformersRunning, Gives: startup.APIServerReady}).
		Append(fx.StartStopHook(c.StartComponents, c.StopComponents))
}))

func supervisorOptions(cfg *config.Config, node nodeinfo.Description, ports Ports, keeper *pki.Keeper, a *pki.Authorities, c *ControlPlane) (supervisor.Options, error) {
	spec := pki.Spec{CommonName: "postern-supervisor", Hosts: append(Hosts(cfg, node, ports), join.ServerName), Server: true}
	leaf, err := keeper.Ensure("serving-supervisor", a.Server, spec)
	options := supervisor.Options{Address: ports.Listen(ports.Supervisor), Certificate: func() *tls.Certificate { return leaf.Certificate() }}
	if ports.Inner.IsValid() {
		options.APIAddress, options.Public = ports.Inner.String(), c.public()
	}
	return options, err
}

func check(c *ControlPlane) health.Out {
	return health.Out{Check: health.Check{Name: "api", Report: func(ctx context.Context) []health.Item {
		item := health.Item{Name: "readyz", Detail: "ready", Healthy: true, Gates: true}
		if err := c.probe(ctx); err != nil {
			item.Healthy, item.Detail = false, "not ready; see "+c.api.Status().LogFile+": "+err.Error()
		}
		return []health.Item{item}
	}}}
}
