package admission

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// Module provides the tunnel's Authenticator and the router's Relays.
var Module = fx.Module("admission",
	fx.Provide(
		NewGate,
		func(g *Gate) tunnel.Authenticator { return g.Node },
		func(g *Gate) controllers.Out { return controllers.Out{Controller: g} },
		func(g *Gate) health.Out { return health.Out{Check: health.Check{Name: "admission", Report: g.report}} },
		supervisorRoutes, tokenRoutes,
		func(g *Gate, cfg *config.Config) (egress.Relays, error) {
			if !cfg.EgressRelay {
				return nil, nil
			}
			return g.Relays(cfg.EgressRelaySelector)
		},
	),
	fx.Invoke(func(g *Gate, sessions *tunnel.Server) { g.Guard(sessions) }),
)

// supervisorRoutes also tells those who take this for a managed server what to do instead.
func supervisorRoutes(g *Gate, r *roots.Roots) supervisor.Outs {
	return supervisor.Outs{Routes: []supervisor.Route{
		g.tokens.CARoute(r.Tunnel.PEM),
		{Pattern: "/v1-postern/", Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "this server is attached to a cluster that it does not run; set kubeconfig here too", http.StatusNotFound)
		})},
	}}
}

func tokenRoutes() (out admin.Outs) {
	for _, path := range []string{join.CreateTokenPath, join.ListTokensPath, join.DeleteTokenPath} {
		out.Routes = append(out.Routes, admin.JSON(path, func(context.Context, json.RawMessage) (struct{}, error) {
			return struct{}{}, errors.New("an attached server stores no expiring tokens; use server/agent-token, or a projected service-account token")
		}))
	}
	return out
}
