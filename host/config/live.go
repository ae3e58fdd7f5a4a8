package config

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"reflect"
	"sync"
	"sync/atomic"
	"syscall"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/startup"
)

// Module provides *Live for the *Config in the graph, logs its warnings, and
// reloads it on SIGHUP.
var Module = fx.Module("config", fx.Provide(NewLive), fx.Invoke(reloadOnHangup))

// Live is the configuration of a running process. Only egress-selector-mode,
// policies and policy-keys ever change in it.
type Live struct {
	current atomic.Pointer[Config]

	mu        sync.Mutex // guards listeners, and keeps changes in order
	listeners []func(*Config)
}

// NewLive returns a Live that starts as cfg.
func NewLive(cfg *Config) *Live {
	live := &Live{}
	live.current.Store(cfg)
	return live
}

// Current returns the configuration in force. It takes no lock.
func (l *Live) Current() *Config { return l.current.Load() }

// OnChange has fn called after each later reload, one call at a time. The
// values may be the same as before.
func (l *Live) OnChange(fn func(*Config)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listeners = append(l.listeners, fn)
}

// Apply puts the mode, the policies and their keys of next in force and tells the listeners.
func (l *Live) Apply(next *Config) {
	l.mu.Lock()
	defer l.mu.Unlock()
	merged := *l.Current()
	merged.EgressSelectorMode, merged.Policies, merged.PolicyKeys = next.EgressSelectorMode, next.Policies, next.PolicyKeys
	l.current.Store(&merged)
	for _, fn := range l.listeners {
		fn(&merged)
	}
}

// Reload reads the files again, under the same flags and variables. It returns
// the changed keys that only a restart can apply. After an error nothing has changed.
func (l *Live) Reload() (needRestart []string, err error) {
	before := l.Current()
	next, err := before.source.load(before.Role)
	if err != nil {
		return nil, err
	}
	l.Apply(next)
	after := l.Current()
	for _, k := range keys {
		if !reflect.DeepEqual(k.field(after).Interface(), k.field(next).Interface()) {
			needRestart = append(needRestart, k.name)
		}
	}
	return needRestart, nil
}

func reloadOnHangup(lc fx.Lifecycle, live *Live, log *slog.Logger) {
	for _, warning := range live.Current().Warnings {
		log.Warn(warning)
	}
	hangups := make(chan os.Signal, 1)
	// The handler is never removed, so a SIGHUP cannot cut a shutdown short.
	signal.Notify(hangups, syscall.SIGHUP)
	startup.Add(lc, startup.Step{Name: "config reload", Gives: startup.Base}).Append(background.Hook(func(ctx context.Context) {
		for {
			select {
			case <-hangups:
				live.reloadAndLog(log)
			case <-ctx.Done():
				return
			}
		}
	}))
}

func (l *Live) reloadAndLog(log *slog.Logger) {
	needRestart, err := l.Reload()
	if err != nil {
		log.Error("Configuration not reloaded; the former one stays in force", "error", err)
		return
	}
	log.Info("Configuration reloaded", "mode", l.Current().EgressSelectorMode, "policies", len(l.Current().Policies))
	if len(needRestart) > 0 {
		log.Warn("Some changed keys take effect only after a restart", "keys", needRestart)
	}
}
