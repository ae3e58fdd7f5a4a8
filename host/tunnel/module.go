package tunnel

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/supervisor"
)

// Module provides the *Server and gives its routes to the supervisor. It needs a ServerID and an Authenticator.
var Module = fx.Module("tunnel",
	fx.Provide(
		func(lc fx.Lifecycle, id ServerID, authenticate Authenticator, log *slog.Logger, registry prometheus.Registerer) (*Server, error) {
			s := NewServer(id, authenticate, log)
			startup.Add(lc, startup.Step{Name: "tunnel server", Needs: startup.DatastoreUp, Gives: startup.HandlersReady}).
				Append(fx.StartStopHook(s.Start, s.Close))
			// Streams end with the API server or the egress socket, so their time to finish must come before either stops.
			startup.Add(lc, startup.Step{Name: "open streams", Needs: startup.APIServerLaunched | startup.EgressListening | startup.InformersRunning}).
				Append(fx.StopHook(s.awaitStreams))
			return s, s.Register(registry)
		},
		func(s *Server) supervisor.Outs { return supervisor.Outs{Routes: s.Routes()} },
	),
)
