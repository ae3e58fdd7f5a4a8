package egress

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/background"
)

const (
	accessBacklog  = 8192
	standardOutput = "-"
)

// AccessLog writes one JSON line for each connection that has ended or failed.
// A slow or full disk costs lines, which are counted, and never a connection.
// A nil *AccessLog is one that is switched off.
type AccessLog struct {
	log     *slog.Logger
	path    string
	records chan Record
	reopen  chan struct{}
	dropped atomic.Uint64

	// The rest belongs to Run.
	file     *os.File
	torn     bool // the file ends in the middle of a line
	complain rate.Sometimes
}

// OpenAccessLog appends to the file at path, or to standard output for "-".
func OpenAccessLog(log *slog.Logger, path string) (*AccessLog, error) {
	a := &AccessLog{
		log: log, path: path,
		records:  make(chan Record, accessBacklog),
		reopen:   make(chan struct{}, 1),
		complain: rate.Sometimes{Interval: time.Minute},
	}
	if err := a.open(); err != nil {
		return nil, fmt.Errorf("cannot open the access log: %w; set access-log to a file that this user can write, or to - for standard output", err)
	}
	return a, nil
}

func (a *AccessLog) open() error {
	if a.path == standardOutput {
		a.file = os.Stdout
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(a.path), 0o750); err != nil {
		return err
	}
	file, err := os.OpenFile(a.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	a.close()
	a.file = file
	return nil
}

func (a *AccessLog) close() {
	if a.file != nil && a.path != standardOutput {
		_ = a.file.Close()
	}
}

func (a *AccessLog) add(r Record) {
	if a == nil {
		return
	}
	select {
	case a.records <- r:
	default:
		a.dropped.Add(1)
	}
}

// Dropped counts the lines that were lost.
func (a *AccessLog) Dropped() uint64 {
	if a == nil {
		return 0
	}
	return a.dropped.Load()
}

// Reopen has the file opened afresh, as is needed after it was moved away.
func (a *AccessLog) Reopen() { background.Wake(a.reopen) }

// Run writes until ctx ends, then writes what is left and closes the file.
func (a *AccessLog) Run(ctx context.Context) {
	defer a.close()
	for ctx.Err() == nil || len(a.records) > 0 {
		select {
		case r := <-a.records:
			a.reopenIfAsked()
			a.write(r)
		case <-ctx.Done():
		}
	}
}

func (a *AccessLog) reopenIfAsked() {
	select {
	case <-a.reopen:
		if err := a.open(); err != nil {
			a.log.Error("Cannot reopen the access log; the former file stays in use", "error", err)
		}
	default:
	}
}

func (a *AccessLog) write(r Record) {
	line, err := json.Marshal(r)
	if err == nil {
		if line = append(line, '\n'); a.torn {
			line = append([]byte{'\n'}, line...)
		}
		var n int
		if n, err = a.file.Write(line); n > 0 {
			a.torn = line[n-1] != '\n'
		}
	}
	if err != nil {
		a.dropped.Add(1)
		a.complain.Do(func() { a.log.Error("Cannot write the access log; lines are being lost", "error", err) })
	}
}
