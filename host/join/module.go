//go:build !tunnelonly

package join

import (
	"context"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/join/internal/revoke"
	"github.com/postern-project/postern/host/join/internal/scrape"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// The admin socket's routes.
const (
	CreateTokenPath = "/v1/tokens/create"
	ListTokensPath  = "/v1/tokens"
	DeleteTokenPath = "/v1/tokens/delete"
	ListNodesPath   = "/v1/nodes"
	RevokeNodePath  = "/v1/nodes/revoke"
)

// What ListNodesPath and RevokeNodePath answer.
type (
	NodeInfo   = revoke.NodeInfo
	Revocation = revoke.Revocation
)

// Module is the server's side of joining.
var Module = fx.Module("join",
	scrape.Module,
	fx.Provide(
		NewRegistry, NewTokens, NewGate, NewService, adminRoutes, admit.NewLabeller, revoke.NewController, followRotation,
		func(r *Registry) *admit.Registry { return r.nodes },
		func(t *Tokens) revoke.Tokens { return t.usable },
		func(g *Gate) revoke.Unrevocable { return g.mustRenew },
		func(g *Gate) tunnel.Authenticator { return g.Node },
		func(s *Service) supervisor.Outs { return supervisor.Outs{Routes: s.Routes()} },
	),
	fx.Invoke(loadRecords, revoke.EvictDropped),
)

func loadRecords(lc fx.Lifecycle, r *Registry, t *Tokens) {
	lc = startup.Add(lc, startup.Step{Name: "node records", Needs: startup.DatastoreUp, Gives: startup.HandlersReady})
	r.nodes.Records.Attach(lc)
	r.nodes.Revoked.Attach(lc)
	r.nodes.Rotation.Copy().Attach(lc)
	// The copy tells a right token from a guess without asking etcd.
	t.stored.Attach(lc)
}

func adminRoutes(nodes revoke.Commands, t *Tokens) admin.Outs {
	nodes.Servers.Report(rollout.LimitedTokens, 0, nil)
	return admin.Outs{Routes: []admin.Route{
		admin.JSON(ListNodesPath, nodes.List),
		admin.JSON(RevokeNodePath, nodes.Revoke),
		admin.JSON(CreateTokenPath, func(ctx context.Context, order TokenOrder) (NewToken, error) {
			if order.Limited() {
				if err := nodes.Servers.Require(ctx, rollout.LimitedTokens); err != nil {
					return NewToken{}, err
				}
			}
			return t.Create(ctx, order)
		}),
		admin.JSON(ListTokensPath, func(ctx context.Context, _ struct{}) ([]TokenInfo, error) { return t.List(ctx) }),
		admin.JSON(DeleteTokenPath, t.Delete),
	}}
}
