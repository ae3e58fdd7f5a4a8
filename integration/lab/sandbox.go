//go:build linux

package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// One executable plays three parts, told apart by these variables: the process
// that the user started, the sandbox that it starts, and each host's PID 1.
const (
	envScratch = "LAB_SCRATCH"
	envRoot    = "LAB_STARTED_BY_ROOT"
	envBoot    = "LAB_BOOT"
)

// /proc/self shows the first thread's namespaces, so that thread must never be one that enters a host.
func init() { runtime.LockOSThread() }

// Main obtains postern and the needs, runs the tests in the sandbox, and exits. Call it from TestMain.
func Main(m interface{ Run() int }, needs ...*Need) {
	os.Exit(dispatch(m.Run, needs))
}

func dispatch(run func() int, needs []*Need) int {
	var code int
	var err error
	switch {
	case os.Getenv(envBoot) != "":
		err = runInit(os.Getenv(envBoot))
	case scratch() == "":
		code, err = runSandbox(append([]*Need{Postern}, needs...))
	default:
		if err = setUpSandbox(); err == nil {
			code = run()
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		return 1
	}
	return code
}

func runSandbox(needs []*Need) (code int, err error) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	dir, remove, err := makeScratch()
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, remove()) }()

	root := os.Geteuid() == 0
	cmd := selfCommand(os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), envScratch+"="+dir, envRoot+"="+strconv.FormatBool(root))
	for _, need := range needs {
		cmd.Env = append(cmd.Env, need.obtain(dir))
		if len(signals) > 0 {
			return 0, errors.New("interrupted")
		}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	if !root {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := cmd.Start(); err != nil {
		return 0, noNamespaces(err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // it may have ended already
		}
	}()
	if err := cmd.Wait(); !cmd.ProcessState.Exited() {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

func setUpSandbox() error {
	if err := detachMounts(); err != nil {
		return noNamespaces(err)
	}
	return setUp("lo")
}

func noNamespaces(err error) error {
	return fmt.Errorf("cannot make namespaces: %w; allow unprivileged user namespaces (`unshare -Urn true` must succeed), or run as root", err)
}

func selfCommand(args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Args[0] = os.Args[0]
	return cmd
}
