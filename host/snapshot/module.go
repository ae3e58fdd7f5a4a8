package snapshot

import (
	"context"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
)

// The admin routes of the snapshot commands.
const (
	// SettingsPath answers with the server's Settings, S3 keys included: the socket is its user's alone.
	SettingsPath = "/v1/snapshots/settings"
	// SavePath takes Settings and streams Events.
	SavePath = "/v1/snapshots/save"
)

// Module takes the scheduled snapshots, and those that the command line asks for.
var Module = fx.Module("snapshot",
	fx.Provide(
		NewSaver,
		func(s *Saver) controllers.Out { return controllers.Out{Controller: newAnnotator(s)} },
		func(s *Saver) health.Out { return health.Out{Check: health.Check{Name: "snapshots", Report: s.Report}} },
		routes,
	),
	fx.Invoke(func(lc fx.Lifecycle, s *Saver, client kubernetes.Interface) {
		s.api = client.CoreV1()
		startup.Add(lc, startup.Step{Name: "scheduled snapshots", Needs: startup.ControllersSynced}).Append(background.Hook(s.Run))
	}),
)

func routes(s *Saver) admin.Outs {
	return admin.Outs{Routes: []admin.Route{
		admin.JSON(SettingsPath, func(ctx context.Context, _ struct{}) (Settings, error) { return s.readSecret(ctx, s.settings), nil }),
		admin.Stream(SavePath, s.stream),
	}}
}

// stream saves for a client. One that leaves ends ctx, and with it the save. One
// that only stops reading loses progress reports, and holds nothing up.
func (s *Saver) stream(ctx context.Context, settings Settings, send func(Event) error) error {
	const maxProgress, maxOthers = 8, 8
	events, result := make(chan Event, maxProgress+maxOthers), make(chan error, 1)
	go func() {
		result <- s.Save(ctx, settings, func(event Event) {
			if event.Progress == nil || len(events) < maxProgress {
				events <- event
			}
		})
	}()
	for {
		select {
		case event := <-events:
			_ = send(event)
		case err := <-result:
			for len(events) > 0 {
				_ = send(<-events)
			}
			return err
		}
	}
}
