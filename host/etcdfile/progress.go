package etcdfile

import (
	"context"
	"time"
)

const reportEvery = 100 * time.Millisecond

// Progress says how far one step of a long transfer has come, in bytes.
type Progress struct {
	Step  string `json:"step"`
	Done  int64  `json:"done"`
	Total int64  `json:"total"`
}

// A Reporter receives the Progress of a transfer. It may be nil.
type Reporter = func(Progress)

// A Meter counts the bytes written to it, reports them ten times a second and
// at the end, and fails once its context has ended.
type Meter struct {
	ctx      context.Context
	report   Reporter
	progress Progress
	reported time.Time
}

// NewMeter returns a Meter for one step.
func NewMeter(ctx context.Context, step string, total int64, report Reporter) *Meter {
	return &Meter{ctx: ctx, report: report, progress: Progress{Step: step, Total: total}}
}

func (m *Meter) Write(p []byte) (int, error) {
	m.progress.Done = min(m.progress.Done+int64(len(p)), m.progress.Total)
	if m.report != nil && (m.progress.Done == m.progress.Total || time.Since(m.reported) > reportEvery) {
		m.reported = time.Now()
		m.report(m.progress)
	}
	return len(p), context.Cause(m.ctx)
}
