package roster

import (
	"log/slog"
	"net/netip"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/attendance"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/serverlist"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/internal/webproxy"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
)

// Module provides the *Roster, and passes it on to agents and to the kubernetes Service.
var Module = fx.Module("roster",
	fx.Provide(
		New, newRollout,
		func(r *Roster) (join.Servers, tunnel.ServerID) { return r, tunnel.ServerID(r.self.ID) },
		func(r *Roster, cfg *config.Config, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: publisher{r, cfg.ServiceCIDR[0].Addr().Is4(), log}}
		},
	),
	fx.Invoke(announce),
	attendance.Condition,
)

// Enlist lists this server. It waits until the API server is ready, so that no client is sent here sooner.
var Enlist = fx.Module("enlist", fx.Invoke(func(lc fx.Lifecycle, r *Roster, agents *tunnel.Server) {
	lc = startup.Add(lc, startup.Step{Name: "list this server", Needs: startup.APIServerReady})
	// Agents dial a server only once it is listed, so the time in which dials wait for them begins again.
	lc.Append(fx.StartHook(agents.Start))
	lc.Append(background.Hook(r.Run))
}))

func announce(lc fx.Lifecycle, r *Roster, live *config.Live, agents *tunnel.Server, index *routes.Index) {
	again := serverlist.Announce(source{r}, live, agents)
	r.servers.OnChange(func(name string) {
		for _, way := range r.servers.Cached(name).Value.Ways() {
			webproxy.Exempt(way.Supervisor.String())
			webproxy.Exempt(way.API.String())
		}
		again()
		var servers []routes.Server
		for _, s := range r.Live() {
			servers = append(servers, routes.Server{Name: s.ID, IPs: addressesOf(s)})
		}
		index.SetServers(servers)
	})
	r.servers.Attach(startup.Add(lc, startup.Step{Name: "server list", Needs: startup.DatastoreUp, Gives: startup.HandlersReady}))
}

type source struct{ *Roster }

func (s source) Servers() []tunnel.ServerInfo                { return join.TunnelServers(s.Live()) }
func (source) PodNetworks(cfg *config.Config) []netip.Prefix { return cfg.ClusterCIDR }

func addressesOf(server join.Server) (ips []netip.Addr) {
	for _, way := range server.Ways() {
		ips = append(ips, way.API.Addr())
	}
	return ips
}
