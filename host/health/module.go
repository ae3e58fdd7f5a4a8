package health

import (
	"context"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/startup"
)

// StatusPath is the admin route that answers with a Report.
const StatusPath = "/v1/status"

// Module provides the *Monitor and its admin route.
var Module = fx.Module("health", fx.Provide(NewMonitor, statusRoute))

// Ready switches the checks on once all else has started, and keeps systemd informed.
var Ready = fx.Invoke(runChecks)

func statusRoute(monitor *Monitor) admin.Out {
	return admin.Out{Route: admin.JSON(StatusPath, func(context.Context, struct{}) (Report, error) {
		return monitor.Report(), nil
	})}
}

type params struct {
	fx.In
	Lifecycle fx.Lifecycle
	Monitor   *Monitor
	Log       *slog.Logger
	Checks    []Check `group:"health"`
}

func runChecks(p params) {
	lc := startup.Add(p.Lifecycle, startup.Step{Name: "health checks", Needs: startup.AllStarted, Gives: startup.Reporting})
	lc.Append(fx.StartStopHook(func() { p.Monitor.Run(p.Checks) }, p.Monitor.Stop))
	if os.Getenv("NOTIFY_SOCKET") != "" {
		lc.Append(background.Hook(func(ctx context.Context) { informSystemd(ctx, p.Monitor, p.Log) }))
	}
}

// informSystemd sends READY=1 once, a status line at each change, and STOPPING=1 at the end.
func informSystemd(ctx context.Context, monitor *Monitor, log *slog.Logger) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.Warn("Cannot notify systemd", "error", err)
		}
	}
	defer notify(daemon.SdNotifyStopping)
	announced, lastStatus, pause := false, "", recentFor
	for running := true; running; running = background.Pause(ctx, pause) {
		report := monitor.Report()
		if status := statusLine(report); status != lastStatus {
			notify("STATUS=" + status)
			lastStatus = status
		}
		if report.Ready && !announced {
			notify(daemon.SdNotifyReady)
			announced, pause = true, 30*time.Second
		}
	}
}

func statusLine(report Report) string {
	switch {
	case report.Healthy:
		return "Healthy"
	case report.Ready:
		return "Ready, but postern status reports a fault"
	}
	return "Not ready: " + strings.Join(report.Blockers(), ", ")
}
