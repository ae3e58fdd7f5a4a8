// Package transport adds the ways into the router that an API server set up for
// Konnectivity may use: gRPC on a Unix socket, and HTTP CONNECT over mutual TLS.
package transport

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/unixsock"
)

// Module listens on egress-grpc-socket and egress-listen, where they are set.
var Module = fx.Module("transport",
	fx.Provide(NewMutualTLS, func(m *MutualTLS) health.Out {
		return health.Out{Check: health.Check{Name: "egress-listen", Report: m.report}}
	}),
	fx.Invoke(serveGRPC, serveTCP),
)

func serveGRPC(lc fx.Lifecycle, cfg *config.Config, router *egress.Router, log *slog.Logger) {
	path := cfg.EgressGRPCSocket
	if path == "" {
		return
	}
	server := NewGRPCServer(func(ctx context.Context, target string) (io.ReadWriteCloser, error) {
		conn, err := router.Dial(ctx, "grpc:"+path, target)
		if err != nil {
			return nil, err
		}
		return conn, nil
	})
	lc = startup.Add(lc, startup.Step{Name: "egress gRPC socket", Needs: startup.RouterReady, Gives: startup.EgressListening})
	lc.Append(fx.StartStopHook(func() error {
		listener, err := unixsock.Listen(path)
		if err != nil {
			return fmt.Errorf("egress-grpc-socket: %w", err)
		}
		go func() {
			if err := server.Serve(listener); err != nil {
				log.Error("The gRPC egress socket has stopped serving", "error", err)
			}
		}()
		return nil
	}, server.Stop))
}

func serveTCP(lc fx.Lifecycle, cfg *config.Config, proxy *egress.Proxy, m *MutualTLS) {
	if cfg.EgressListen == "" {
		return
	}
	// The proxy closes this listener with its own.
	lc = startup.Add(lc, startup.Step{Name: "egress port", Needs: startup.RouterReady, Gives: startup.EgressListening})
	lc.Append(fx.StartHook(func() error {
		listener, err := net.Listen("tcp", cfg.EgressListen)
		if err != nil {
			return fmt.Errorf("egress-listen: %w; choose a free port at an address of this host", err)
		}
		proxy.Serve(m.Wrap(listener))
		return nil
	}))
}
