package agent

import (
	"context"
	"errors"
	"net"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
)

// Module joins at start, and then holds the tunnels and the local API address. It needs Options.
var Module = fx.Module("agent",
	fx.Provide(
		NewNode, NewLink,
		func(n *Node) certificates.Out { return certificates.Out{Rotator: n.Rotate} },
		func(l *Link) health.Out { return health.Out{Check: health.Check{Name: "tunnel", Report: l.report}} },
	),
	fx.Invoke(run),
)

type optional struct {
	fx.In
	Offline offlineapi.Cache `optional:"true"`
}

func run(lc fx.Lifecycle, cfg *config.Config, n *Node, link *Link, given optional) error {
	if n.offline = given.Offline; n.offline == nil && n.request.Node.Autonomous {
		return errors.New("node-autonomy needs the module of package autonomous")
	}
	var local net.Listener
	var step pki.Step
	balancer := n.balancer()
	joining := startup.Add(lc, startup.Step{Name: "join", Needs: startup.ControllersSynced, Gives: startup.NodeJoined})
	joining.Append(fx.StartHook(func(ctx context.Context) (err error) {
		if err := n.Start(ctx); err != nil {
			return err
		}
		if local, err = listenLocally(); err != nil {
			return err
		}
		if err := n.writeKubeconfigs(cfg, local.Addr()); err != nil {
			return err
		}
		link.localAPI = local.Addr().(*net.TCPAddr).AddrPort()
		link.Prepare()
		step = n.identity.Load().CAStep
		close(n.started)
		return nil
	}))
	joining.Append(background.Hook(n.Maintain))
	joining.Append(background.Hook(func(ctx context.Context) { balancer.Serve(ctx, local) }))
	joining.Append(background.Hook(func(ctx context.Context) { n.followRotation(ctx, step, balancer) }))
	if n.offline != nil {
		joining.Append(fx.StopHook(n.offline.Stop))
	}
	lc = startup.Add(lc, startup.Step{Name: "tunnels", Needs: startup.NodeJoined, Gives: startup.TunnelsHeld})
	lc.Append(background.Hook(func(ctx context.Context) {
		api, err := kubeapi.NewCore(n.access(join.ForKubeletClient, local.Addr()).RESTConfig())
		if err == nil {
			err = link.authorizer.Run(ctx, api)
		}
		if err != nil {
			n.log.Error("Cannot watch this node's pods, so dials to them will be refused", "error", err)
		}
	}))
	lc.Append(background.Hook(link.Run))
	return nil
}
