// Package retry sets the back-off library up for a daemon: it never gives up, and it does not flood the log.
package retry

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// repeatAfter is how long the same error is not logged again.
const repeatAfter = 30 * time.Second

// A Policy says how to repeat an attempt.
type Policy struct {
	// Pause doubles up to MaxPause, with jitter. Without MaxPause it stays.
	Pause, MaxPause time.Duration
	// Final, unless nil, tells the errors that another attempt cannot mend.
	Final func(error) bool
	// Log, unless nil, gets Warning with each new error, except during Quiet.
	Log     *slog.Logger
	Warning string
	Quiet   time.Duration
}

// Until repeats attempt until it succeeds, its error is final or ctx ends.
func Until[T any](ctx context.Context, p Policy, attempt func() (T, error)) (T, error) {
	pace := &backoff.ExponentialBackOff{InitialInterval: p.Pause, MaxInterval: cmp.Or(p.MaxPause, p.Pause), Multiplier: 2, RandomizationFactor: 0.25}
	began, warned, last := time.Now(), time.Time{}, ""
	return backoff.Retry(ctx, func() (T, error) {
		result, err := attempt()
		if err != nil && p.Final != nil && p.Final(err) {
			err = backoff.Permanent(err)
		}
		return result, err
	}, backoff.WithBackOff(pace), backoff.WithMaxElapsedTime(0), backoff.WithNotify(func(err error, _ time.Duration) {
		if p.Log != nil && time.Since(began) >= p.Quiet && (time.Since(warned) > repeatAfter || err.Error() != last && time.Since(warned) > time.Second) {
			warned, last = time.Now(), err.Error()
			p.Log.Warn(p.Warning, "error", err)
		}
	}))
}

// Do is Until for an attempt with no result.
func Do(ctx context.Context, p Policy, attempt func() error) error {
	_, err := Until(ctx, p, func() (struct{}, error) { return struct{}{}, attempt() })
	return err
}

// Accept waits out a listener's passing faults. It fails once the listener is closed or ctx has ended.
func Accept(ctx context.Context, l net.Listener, log *slog.Logger) (net.Conn, error) {
	return Until(ctx, Policy{
		Pause: 100 * time.Millisecond, Final: func(err error) bool { return errors.Is(err, net.ErrClosed) },
		Log: log, Warning: "Cannot accept a connection; if descriptors ran out, raise the limit on open files (LimitNOFILE)",
	}, l.Accept)
}
