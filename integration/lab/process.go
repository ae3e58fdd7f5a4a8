//go:build linux

package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const hostPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// StartCommand starts cmd on the host, in the place of cmd.Start. The caller must call cmd.Wait, or the host cannot power off.
// cmd.Env is added to the host's environment, and cmd.Dir defaults to the host's Dir.
func (h *Host) StartCommand(cmd *exec.Cmd) error {
	cmd.Env = slices.Concat([]string{"PATH=" + hostPath + ":" + kubeBinDir(), "HOME=" + h.Dir, "GORACE=log_path=" + h.raceReports()}, h.Env, cmd.Env)
	if cmd.Dir == "" {
		cmd.Dir = h.Dir
	}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of the terminal's Ctrl-C
	}
	// The shell looks the program up on the host, and waits until it has been moved into the host's cgroups.
	held, release, err := os.Pipe()
	if err != nil {
		return err
	}
	defer held.Close()
	defer release.Close()
	enterCgroups := ""
	if h.tools != "" {
		enterCgroups = "nsenter --cgroup=/proc/1/ns/cgroup --"
	}
	script := fmt.Sprintf(`read _ <&%[1]d; exec %[2]s "$@" %[1]d<&-`, 3+len(cmd.ExtraFiles), enterCgroups)
	cmd.ExtraFiles = append(cmd.ExtraFiles, held)
	cmd.Path, cmd.Args, cmd.Err = "/bin/sh", append([]string{"sh", "-c", script, "sh"}, cmd.Args...), nil
	// mnt comes last, as it changes what /proc shows.
	if err := h.enter(cmd.Start, "net", "uts", "ipc", "pid", "mnt"); err != nil || h.tools == "" {
		return err
	}
	if err := joinCgroups(h.cgroup(), cmd.Process.Pid); err != nil {
		return errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	return nil
}

// Result is what a finished program left.
type Result struct {
	Args           []string
	Stdout, Stderr string
	Code           int // -1 if a signal ended it
}

// Err is nil if the program succeeded, and otherwise holds what it printed.
func (r Result) Err() error {
	if r.Code == 0 {
		return nil
	}
	return fmt.Errorf("%s: exit status %d: %s", strings.Join(r.Args, " "), r.Code, strings.TrimSpace(r.Output()))
}

// Output is all that the program printed.
func (r Result) Output() string { return r.Stdout + r.Stderr }

// OK fails the test unless the program succeeded, and returns its standard output.
func (r Result) OK(t T) string {
	t.Helper()
	if err := r.Err(); err != nil {
		t.Fatalf("%v", err)
	}
	return r.Stdout
}

// Fails fails the test unless the program failed and printed each of the parts.
func (r Result) Fails(t T, parts ...string) {
	t.Helper()
	if r.Code == 0 || !containsAll(r.Output(), parts) {
		t.Fatalf("%s: want a failure that says %q, got exit status %d: %s", strings.Join(r.Args, " "), parts, r.Code, r.Output())
	}
}

// Run runs a program on the host to its end, which must come within [WaitLimit].
func (h *Host) Run(t T, args ...string) Result {
	t.Helper()
	return h.RunInput(t, "", args...)
}

// RunInput is [Host.Run] with standard input.
func (h *Host) RunInput(t T, input string, args ...string) Result {
	t.Helper()
	// Not the test's context, which has ended by the time that its clean-ups run.
	ctx, cancel := context.WithTimeout(context.Background(), WaitLimit)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stdout, &stderr, 10*time.Second
	must(t, "starting "+args[0]+" on "+h.Name, h.StartCommand(cmd))
	_ = cmd.Wait() // the result has the exit status
	if ctx.Err() != nil {
		t.Fatalf("%q did not end on %s; it printed: %s%s", args, h.Name, &stdout, &stderr)
	}
	return Result{Args: args, Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// A Process is a program that runs in the background on a host, at the longest until the lab ends.
type Process struct {
	Host *Host
	// Args is the command line, which a test may change before a Restart.
	Args []string

	cmd  *exec.Cmd
	log  Log
	done chan struct{}
}

// Start starts a program on the host.
func (h *Host) Start(t T, args ...string) *Process {
	t.Helper()
	p := &Process{Host: h, Args: args}
	p.start(t)
	return p
}

func (p *Process) name() string { return p.Host.Name + "-" + filepath.Base(p.Args[0]) }

func (p *Process) start(t T) {
	t.Helper()
	file, err := p.Host.lab.newLog(p.name())
	must(t, "creating a log", err)
	defer file.Close()
	cmd, done := exec.Command(p.Args[0], p.Args[1:]...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = file, file
	must(t, "starting "+p.name(), p.Host.StartCommand(cmd))
	p.cmd, p.done, p.log = cmd, done, Log{path: file.Name(), done: done}
	go func() {
		_ = cmd.Wait() // Wait has the exit status
		close(done)
	}()
}

// PID is the process's ID in the test's /proc. On its host it has another.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Running reports whether the process has yet to end.
func (p *Process) Running() bool { return !closed(p.done) }

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(t T, signal os.Signal) {
	t.Helper()
	if err := p.cmd.Process.Signal(signal); !errors.Is(err, os.ErrProcessDone) {
		must(t, "signalling "+p.name(), err)
	}
}

// Wait returns the exit status once the process has ended; -1 if a signal ended it.
func (p *Process) Wait(t T) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(WaitLimit):
		p.Signal(t, syscall.SIGQUIT) // a Go program writes its stacks to the log
		t.Fatalf("%s did not end", p.name())
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM and returns the exit status.
func (p *Process) Stop(t T) int {
	t.Helper()
	p.Signal(t, syscall.SIGTERM)
	return p.Wait(t)
}

// Kill is kill -9, of this process alone.
func (p *Process) Kill(t T) {
	t.Helper()
	p.Signal(t, syscall.SIGKILL)
	p.Wait(t)
}

// Restart stops the process if it runs, and starts it with an empty log. The extra arguments are added to Args.
func (p *Process) Restart(t T, extra ...string) {
	t.Helper()
	p.Stop(t)
	p.Args = slices.Concat(p.Args, extra)
	p.start(t)
}

// Log is all that the process has printed since it last started.
func (p *Process) Log() Log { return p.log }

// WaitLog is Log().Wait.
func (p *Process) WaitLog(t T, parts ...string) string {
	t.Helper()
	return p.log.Wait(t, parts...)
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
