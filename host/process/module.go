package process

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
)

// Module provides the *Supervisor. It stops after every step that starts a child, and ends any that is left.
var Module = fx.Module("process",
	fx.Provide(func(dir datadir.Dir, log *slog.Logger) *Supervisor { return NewSupervisor(dir.Path("logs"), log) }, check),
	fx.Invoke(func(lc fx.Lifecycle, s *Supervisor) {
		startup.Add(lc, startup.Step{Name: "child programs", Gives: startup.Base}).Append(fx.StopHook(s.Stop))
	}),
)

func check(s *Supervisor) health.Out {
	return health.Out{Check: health.Check{Name: "components", Report: func(context.Context) (items []health.Item) {
		for _, status := range s.Status() {
			items = append(items, status.item())
		}
		return items
	}}}
}

// item calls a child unhealthy while it is down, and while it is in a loop of quick exits.
func (s Status) item() health.Item {
	item := health.Item{Name: s.Name, Gates: !s.Optional, Healthy: s.PID != 0 && s.Failures < maxQuickExits}
	if item.Healthy {
		item.Detail = fmt.Sprintf("pid %d, up %s, %d restarts", s.PID, time.Since(s.Since).Round(time.Second), s.Restarts)
	} else {
		item.Detail = fmt.Sprintf("restarting after %s; see %s", s.LastExit, s.LogFile)
	}
	return item
}
