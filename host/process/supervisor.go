// Package process runs other programs as supervised children.
//
// A child is restarted with back-off whenever it ends, and the kernel kills it
// if this process dies, so none is ever orphaned or runs twice.
package process

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"
)

// Spec describes a child.
type Spec struct {
	Name string
	Path string
	Args []string
	// Env is added to this process's environment, from which secrets are removed.
	Env []string
	// Grace is the time between SIGTERM and SIGKILL. Zero means five seconds.
	Grace time.Duration
	// Optional means that this process is ready even while the child is down.
	Optional bool
}

// Status is a child's state at one moment.
type Status struct {
	Name     string
	PID      int // zero while it waits to be restarted
	Since    time.Time
	Restarts int
	// Failures counts the latest exits that each came soon after a start.
	Failures int
	LastExit string // empty if it never ended unasked
	LogFile  string
	Optional bool
}

// Supervisor starts children and knows their state.
type Supervisor struct {
	logDir string
	log    *slog.Logger

	mu       sync.Mutex
	children []*Child
}

// NewSupervisor writes each child's output to NAME.log in logDir.
func NewSupervisor(logDir string, log *slog.Logger) *Supervisor {
	return &Supervisor{logDir: logDir, log: log}
}

// Start launches a child and keeps it running until it is stopped.
// If the first launch fails, nothing is left running.
func (s *Supervisor) Start(spec Spec) (*Child, error) {
	if spec.Grace == 0 {
		spec.Grace = 5 * time.Second
	}
	file := &lumberjack.Logger{Filename: filepath.Join(s.logDir, spec.Name+".log"), MaxSize: 20, MaxBackups: 2}
	child := newChild(spec, file, s.log)
	launched := make(chan error)
	go child.supervise(launched)
	if err := <-launched; err != nil {
		return nil, fmt.Errorf("cannot start %s: %w", spec.Name, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.children = append(s.children, child)
	return child, nil
}

// Status lists the children that have not been stopped, oldest first.
func (s *Supervisor) Status() []Status {
	var all []Status
	for _, child := range s.live() {
		all = append(all, child.Status())
	}
	return all
}

// Stop ends every child that is left, newest first.
func (s *Supervisor) Stop(ctx context.Context) error {
	for _, child := range slices.Backward(s.live()) {
		_ = child.Stop(ctx)
	}
	return nil
}

func (s *Supervisor) live() []*Child {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.children = slices.DeleteFunc(s.children, (*Child).ended)
	return slices.Clone(s.children)
}
