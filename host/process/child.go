package process

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/postern-project/postern/host/background"
)

const (
	// A child that ran for stableAfter starts its back-off afresh.
	stableAfter = time.Minute
	// WaitReady gives up after this many quick exits in a row.
	maxQuickExits = 3
)

// Child is a supervised program.
type Child struct {
	spec    Spec
	file    *lumberjack.Logger
	output  *output
	log     *slog.Logger
	restart chan struct{}
	done    chan struct{}

	stopping, killing context.Context
	stop, kill        context.CancelFunc

	mu     sync.Mutex
	status Status
}

func newChild(spec Spec, file *lumberjack.Logger, log *slog.Logger) *Child {
	c := &Child{
		spec: spec, file: file, output: &output{file: file}, log: log,
		restart: make(chan struct{}, 1), done: make(chan struct{}),
		status: Status{Name: spec.Name, LogFile: file.Filename, Optional: spec.Optional},
	}
	c.stopping, c.stop = context.WithCancel(context.Background())
	c.killing, c.kill = context.WithCancel(context.Background())
	return c
}

// Stop sends SIGTERM, then SIGKILL after the grace time or when ctx ends.
// It returns once the child is gone, and always with nil, so that it fits a stop hook.
func (c *Child) Stop(ctx context.Context) error {
	c.stop()
	defer context.AfterFunc(ctx, c.kill)()
	<-c.done
	return nil
}

// Restart ends the child gracefully and starts it again. It does not wait.
func (c *Child) Restart() { background.Wake(c.restart) }

// RestartAndWait is Restart, but returns only once the process that ran has ended.
func (c *Child) RestartAndWait(ctx context.Context) error {
	former := c.Status().PID
	c.Restart()
	return c.WaitReady(ctx, func(context.Context) error {
		if c.Status().PID == former {
			return errors.New("it has not stopped yet")
		}
		return nil
	})
}

// Status returns the child's present state.
func (c *Child) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	if status.PID != 0 && time.Since(status.Since) > stableAfter {
		status.Failures = 0
	}
	return status
}

// WaitReady calls probe until it succeeds. It fails if ctx ends or the child keeps exiting.
func (c *Child) WaitReady(ctx context.Context, probe func(context.Context) error) error {
	var last error
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		attempt, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		last = probe(attempt)
		if status := c.Status(); last != nil && status.Failures >= maxQuickExits {
			return struct{}{}, backoff.Permanent(fmt.Errorf("%s keeps failing: %s; its whole output is in %s", status.Name, status.LastExit, status.LogFile))
		}
		return struct{}{}, last
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(0))
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%s is not ready (%w): %w; its output is in %s", c.spec.Name, ctx.Err(), last, c.file.Filename)
	}
	return err
}

func (c *Child) ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *Child) update(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

func (c *Child) supervise(launched chan<- error) {
	// The death signal follows the thread that forked, so that thread must outlive the child.
	runtime.LockOSThread()
	defer close(c.done)
	defer func() { _ = c.file.Close() }()

	cmd, err := c.launch()
	launched <- err
	if err != nil {
		return
	}
	delays := &backoff.ExponentialBackOff{InitialInterval: 250 * time.Millisecond, Multiplier: 2, MaxInterval: 15 * time.Second}
	for {
		asked := false
		if err == nil {
			asked, err = c.wait(cmd)
		}
		var delay time.Duration
		if !asked {
			delay = c.failed(err, delays)
		}
		if !background.Pause(c.stopping, delay) {
			return
		}
		c.update(func(s *Status) { s.Restarts++ })
		cmd, err = c.launch()
	}
}

func (c *Child) launch() (*exec.Cmd, error) {
	cmd := exec.Command(c.spec.Path, c.spec.Args...)
	cmd.Env = environment(c.spec.Env)
	cmd.Stdout, cmd.Stderr = c.output, c.output
	cmd.SysProcAttr = childAttributes()
	// A grandchild, such as a container's shim, may hold the output pipe open for ever.
	cmd.WaitDelay = time.Second
	c.update(func(s *Status) { s.Since = time.Now() })
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	c.update(func(s *Status) { s.PID = cmd.Process.Pid })
	c.log.Info("Started "+c.spec.Name, "pid", cmd.Process.Pid, "log", c.file.Filename)
	return cmd, nil
}

// wait returns when the child has ended, and says whether we asked it to.
func (c *Child) wait(cmd *exec.Cmd) (asked bool, err error) {
	defer c.update(func(s *Status) { s.PID = 0 })
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // ProcessState says the same, for a clean exit too
		close(exited)
	}()
	select {
	case <-exited:
		return false, fmt.Errorf("%s", cmd.ProcessState)
	case <-c.stopping.Done():
	case <-c.restart:
	}
	_ = cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-exited:
	case <-c.killing.Done():
	case <-time.After(c.spec.Grace):
	}
	_ = cmd.Process.Kill()
	<-exited
	return true, nil
}

// failed records an exit that nobody asked for, and returns the back-off.
func (c *Child) failed(cause error, delays backoff.BackOff) time.Duration {
	lines := c.output.take()
	c.update(func(s *Status) {
		if time.Since(s.Since) > stableAfter {
			s.Failures = 0
			delays.Reset()
		}
		s.Failures++
		s.LastExit = fmt.Sprintf("%v: %s", cause, likelyCause(lines))
	})
	delay := delays.NextBackOff()
	c.log.Error(c.spec.Name+" exited; restarting it", "cause", cause, "delay", delay, "last_output", strings.Join(lines, " | "))
	return delay
}
