// Package background ties long-lived work to an application's lifecycle.
package background

import (
	"context"
	"time"

	"go.uber.org/fx"
)

// Hook runs work from start until stop. Work gets a context of its own, since
// the start context must not own it. Stop returns once work has, or when its time is up.
func Hook(work func(context.Context)) fx.Hook {
	ctx, cancel := context.WithCancel(context.Background())
	var done chan struct{} // nil before the start
	return fx.StartStopHook(func() {
		done = make(chan struct{})
		go func() {
			defer close(done)
			work(ctx)
		}()
	}, func(deadline context.Context) error {
		if cancel(); done == nil {
			return nil
		}
		select {
		case <-done:
			return nil
		case <-deadline.Done():
			return deadline.Err()
		}
	})
}

// Pause waits for d, and reports whether ctx is still alive.
func Pause(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-timer.C:
	}
	return ctx.Err() == nil
}

// Wake leaves a signal for the loop that reads pending, a channel of capacity one, unless one waits there already.
func Wake(pending chan<- struct{}) {
	select {
	case pending <- struct{}{}:
	default:
	}
}
