package join

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// The admin socket's routes.
const (
	CreateTokenPath = "/v1/tokens/create"
	ListTokensPath  = "/v1/tokens"
	DeleteTokenPath = "/v1/tokens/delete"
)

// Module is the server's side of joining.
var Module = fx.Module("join",
	fx.Provide(
		NewRegistry, NewTokens, NewGate, NewDesk, tokenRoutes,
		func(g *Gate) tunnel.Authenticator { return g.Node },
		func(d *Desk) supervisor.Outs { return supervisor.Outs{Routes: d.Routes()} },
		func(r *Registry, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: revoker{r, log}}
		},
		func(r *Registry, live *config.Live, log *slog.Logger) controllers.Out {
			return controllers.Out{Controller: labeller{r, live, log}}
		},
	),
	fx.Invoke(func(lc fx.Lifecycle, r *Registry) {
		r.records.Attach(startup.Add(lc, startup.Step{Name: "node records", Needs: startup.DatastoreUp, Gives: startup.HandlersReady}))
	}, evictDropped),
)

func tokenRoutes(t *Tokens) admin.Outs {
	return admin.Outs{Routes: []admin.Route{
		admin.JSON(CreateTokenPath, t.Create),
		admin.JSON(ListTokensPath, func(ctx context.Context, _ struct{}) ([]TokenInfo, error) { return t.List(ctx) }),
		admin.JSON(DeleteTokenPath, t.Delete),
	}}
}

// evictDropped ends a node's sessions when the record that they rest on is dropped or replaced.
func evictDropped(r *Registry, agents *tunnel.Server) {
	ids := map[string]string{} // OnChange calls one at a time
	r.OnChange(func(name string) {
		was, now := ids[name], r.records.Cached(name).Value.ID
		if ids[name] = now; now == "" {
			delete(ids, name)
		}
		if was != "" && was != now {
			agents.Evict(name, "its Node was deleted")
		}
	})
}
