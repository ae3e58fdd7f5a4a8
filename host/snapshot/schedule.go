package snapshot

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/etcdfile"
)

// Run takes the scheduled snapshots until ctx ends.
func (s *Saver) Run(ctx context.Context) {
	if s.schedule == nil {
		return
	}
	for due := s.schedule.Next(time.Now()); !due.IsZero(); {
		// Short waits follow the wall clock through a suspend or a correction.
		if !background.Pause(ctx, min(time.Until(due.Round(0)), time.Minute)) {
			return
		}
		if !time.Now().Before(due.Round(0)) {
			due = s.saveScheduled(ctx, &backoff.ExponentialBackOff{InitialInterval: 15 * time.Second, MaxInterval: 15 * time.Minute, Multiplier: 2, RandomizationFactor: 0.25})
		}
	}
}

// saveScheduled repeats the steps that fail until the next snapshot is due, and returns when that is.
func (s *Saver) saveScheduled(ctx context.Context, pauses backoff.BackOff) (next time.Time) {
	j, attempts := &job{settings: s.settings, scheduled: true, send: func(Event) {}}, 0
	next = s.schedule.Next(time.Now())
	_, _ = backoff.Retry(ctx, func() (struct{}, error) { // attempt records its errors
		attempts++
		err := s.attempt(ctx, j)
		uploading := errors.As(err, &uploadError{})
		// What is left then is a damaged database, a file that was deleted meanwhile, or pruning, which the next snapshot repeats.
		if errors.As(err, new(*etcdfile.PageError)) || j.file.Name != "" && (!uploading || errors.Is(err, fs.ErrNotExist)) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(max(time.Until(next), 1)))
	if attempts == 1 {
		return s.schedule.Next(time.Now()) // a save that takes longer than the interval is not followed by another at once
	}
	return next
}
