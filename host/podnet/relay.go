package podnet

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet/internal/netpolicy"
	"github.com/postern-project/postern/host/podnet/internal/relay"
	"github.com/postern-project/postern/host/supervisor"
)

// RelayModule has a server relay WireGuard packets. Under another backend no node has a key, so none is let in.
// It also flags the NetworkPolicies that no backend enforces.
var RelayModule = fx.Module("relay",
	netpolicy.Module,
	fx.Provide(
		func(self nodeinfo.Description, table *peers.Table, metrics prometheus.Registerer, log *slog.Logger) (*relay.Server, error) {
			return relay.NewServer(self.Name, table, metrics, log)
		},
		func(gate *join.Gate, server *relay.Server) supervisor.Out {
			return supervisor.Out{Route: supervisor.Route{Pattern: "GET " + relay.Path, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				node, err := gate.Node(r)
				if refusal, ok := errors.AsType[*join.Refusal](err); ok {
					http.Error(w, refusal.Message, refusal.Status)
				} else if err != nil {
					http.Error(w, err.Error(), http.StatusServiceUnavailable)
				} else {
					server.Serve(w, r, node)
				}
			})}}
		},
	),
	fx.Invoke(func(lc fx.Lifecycle, cfg *config.Config, server *relay.Server, port supervisor.Options, log *slog.Logger) {
		startup.Add(lc, startup.Step{Name: "relay", Gives: startup.HandlersReady}).Append(background.Hook(func(ctx context.Context) {
			var work sync.WaitGroup
			defer work.Wait()
			work.Go(func() { server.Run(ctx) })
			if Backend(cfg.FlannelBackend) != WireGuard {
				return
			}
			if err := server.Observe(ctx, port.Address); ctx.Err() == nil {
				log.Warn("Nodes cannot learn their outside ports here, so fewer will find a direct path; free that UDP port and restart", "error", err)
			}
		}))
	}),
)
