//go:build linux

package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Host has its own network, processes, host name, /etc, /run, /var/lib and /var/log.
// The rest of the file system is the machine's.
type Host struct {
	Name    string
	IP, IP6 netip.Addr // on eth0
	// Dir is the host's to write in, and has the same path for the test. It outlasts a reboot.
	Dir string
	// DataDir, in Dir, is the data-dir of the postern that runs here.
	DataDir string
	// Env is added to the environment of programs started from now on. Nothing is inherited from the test.
	Env []string
	// Build is the postern that the host runs from now on: [Postern], unless the test chooses another.
	Build *Need

	lab   *Lab
	site  *Site  // nil for a host on the lab's own network
	id    byte   // names its link and hardware address
	tools string // the directory laid over /usr; empty unless the host can run pods

	mu      sync.Mutex // guards the rest
	init    *exec.Cmd  // nil while the host is off
	filters []*filter
	pods    byte // stand-in pods so far
	delay   *delayLine
	sockets []io.Closer // of the test's, which would keep the network of a host that is off alive
}

func (h *Host) boot(t T) {
	t.Helper()
	must(t, "starting host "+h.Name, h.startInit())
	must(t, "connecting host "+h.Name, h.connect())
}

func (h *Host) startInit() error {
	spec, err := json.Marshal(bootSpec{Name: h.Name, Dir: h.Dir, Tools: h.tools})
	if err != nil {
		return err
	}
	cmd := selfCommand()
	cmd.Env = []string{envBoot + "=" + string(spec), "GOMAXPROCS=1"}
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Setsid:     true,
	}
	proceed, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	report, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	h.mu.Lock()
	h.init = cmd
	h.mu.Unlock()
	if h.tools != "" {
		if err := errors.Join(removeCgroups(h.cgroup()), joinCgroups(h.cgroup(), cmd.Process.Pid)); err != nil {
			return err
		}
	}
	if err := proceed.Close(); err != nil {
		return err
	}
	if said, _ := io.ReadAll(report); string(said) != bootDone {
		return errors.New("its first process failed, and said why above")
	}
	return nil
}

// PowerOff ends every process of the host at once, pods included. Its files stay, apart from /run.
func (h *Host) PowerOff() {
	h.mu.Lock()
	init, sockets, delay := h.init, h.sockets, h.delay
	h.init, h.sockets, h.delay = nil, nil, nil
	h.mu.Unlock()
	if init == nil {
		return
	}
	// Unplugged first, so that peers hear nothing of the sockets that close.
	h.disconnect()
	delay.close()
	_ = init.Process.Kill()
	_ = init.Wait() // reports the kill
	for _, socket := range sockets {
		_ = socket.Close()
	}
}

// Reboot powers the host off, if it is on, and on again. Cut-offs and partitions stay; start its programs anew.
func (h *Host) Reboot(t T) {
	t.Helper()
	h.PowerOff()
	h.boot(t)
}

// Renumber reboots the host with new addresses.
func (h *Host) Renumber(t T) {
	t.Helper()
	h.PowerOff()
	h.IP, h.IP6 = addresses(h.lab.nextNumber())
	h.boot(t)
}

// Path returns the path at which the test finds one of the host's own files, such as /etc/hosts.
func (h *Host) Path(path string) string { return filepath.Join(h.proc("root"), path) }

// WriteFile writes a file as the host sees it, and returns its path there. A relative path is taken from Dir.
func (h *Host) WriteFile(t T, path, content string) string {
	t.Helper()
	if !filepath.IsAbs(path) {
		path = filepath.Join(h.Dir, path)
	}
	must(t, "writing on "+h.Name, h.enter(func() error { return writeFile(path, content) }, "mnt"))
	return path
}

func writeFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}

// proc returns a path below the /proc entry of the host's first process. None exists while the host is off.
func (h *Host) proc(name string) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.init == nil {
		return fmt.Sprintf("/proc/%s-is-off/%s", h.Name, name)
	}
	return fmt.Sprintf("/proc/%d/%s", h.init.Process.Pid, name)
}

// InNetwork runs work in the host's network. Sockets that it opens stay there; goroutines that it starts do not.
func (h *Host) InNetwork(work func() error) error { return h.enter(work, "net") }

// enter runs work on a thread that has joined some of the host's namespaces.
func (h *Host) enter(work func() error, namespaces ...string) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		err := h.join(namespaces)
		if err == nil {
			err = work()
		}
		result <- err
	}()
	return <-result
}

func (h *Host) join(namespaces []string) error {
	// A thread that shares its root directory with others cannot change mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, name := range namespaces {
		file, err := os.Open(h.proc("ns/" + name))
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(file.Fd()), 0), file.Close()); err != nil {
			return fmt.Errorf("entering the %s namespace of %s: %w", name, h.Name, err)
		}
	}
	return nil
}
