//go:build linux

package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// bootSpec tells a host's first process what to set up.
type bootSpec struct{ Name, Dir, Tools string }

const bootDone = "up"

// runInit is a host's PID 1: it sets up the file system, then reaps orphans until it is killed.
func runInit(encoded string) error {
	var spec bootSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return err
	}
	// The end of input says that this process is in its cgroups.
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}
	if err := spec.mount(); err != nil {
		return fmt.Errorf("host %s: %w", spec.Name, err)
	}
	if err := unix.Sethostname([]byte(spec.Name)); err != nil {
		return err
	}
	signal.Ignore(unix.SIGCHLD) // has the kernel do the reaping
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, unix.SIGTERM)
	fmt.Print(bootDone)
	if err := os.Stdout.Close(); err != nil {
		return err
	}
	<-stop
	return nil
}

func (s bootSpec) mount() error {
	if err := detachMounts(); err != nil {
		return err
	}
	if err := errors.Join(s.mountEtc(), s.private("/var/lib"), s.private("/var/log"), mount("tmpfs", "/run", "tmpfs", 0, "mode=755")); err != nil {
		return err
	}
	if s.Tools == "" {
		return nil
	}
	return s.mountForPods()
}

// detachMounts keeps later mounts from reaching the parent namespace, and shows this PID namespace in /proc.
func detachMounts() error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	return mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
}

// own returns where the host's version of a path is stored.
func (s bootSpec) own(path string) string { return filepath.Join(s.Dir, "root", path) }

func (s bootSpec) mountEtc() error {
	hub, _ := addresses(hubNumber)
	files := map[string]string{
		"/etc/hostname":    s.Name + "\n",
		"/etc/hosts":       "127.0.0.1 localhost\n::1 localhost\n",
		"/etc/machine-id":  fmt.Sprintf("%032x\n", digest(s.Dir)),
		"/etc/resolv.conf": "nameserver " + hub.String() + "\n",
	}
	for path, content := range files {
		if _, err := os.Stat(s.own(path)); err == nil {
			continue // a test may have changed it before a reboot
		}
		if err := writeFile(s.own(path), content); err != nil {
			return err
		}
	}
	if s.overlay("/etc", "/etc") == nil {
		return nil
	}
	// Without root no overlay can cover a directory that has mounts in it, as a container's /etc does.
	return errors.Join(bind(s.own("/etc/hosts"), "/etc/hosts"), bind(s.own("/etc/resolv.conf"), "/etc/resolv.conf"))
}

// private replaces a directory by an empty one.
func (s bootSpec) private(path string) error {
	if err := os.MkdirAll(s.own(path), 0o755); err != nil {
		return err
	}
	return bind(s.own(path), path)
}

// overlay shows the lower directories at path, and keeps changes for this host alone.
func (s bootSpec) overlay(path, lower string) error {
	upper, work := s.own(path), s.own(path+".work")
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
		return err
	}
	if err := mount("overlay", path, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, upper, work)); err != nil {
		return err
	}
	// The kernel makes it with mode 0, which would stop a user from removing the lab.
	return os.Chmod(filepath.Join(work, "work"), 0o700)
}

func (s bootSpec) mountForPods() error {
	steps := []func() error{
		func() error { return s.overlay("/usr", s.Tools+"/usr:/usr") },
		func() error { return s.overlay("/opt", "/opt") },
		s.protectSysctls,
		mountCgroups,
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// protectSysctls keeps a kubelet from changing settings that hold for the whole
// machine, by showing it plain files with the values that it wants.
func (s bootSpec) protectSysctls() error {
	for _, dir := range []string{"/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs"} {
		if err := errors.Join(bind(dir, dir), mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")); err != nil {
			return err
		}
	}
	for name, value := range map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
	} {
		path := "/proc/sys/" + name
		if err := errors.Join(writeFile(s.own(path), value+"\n"), bind(s.own(path), path)); err != nil {
			return err
		}
	}
	return nil
}

func bind(from, to string) error { return mount(from, to, "", unix.MS_BIND, "") }

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mounting %s on %s: %w", source, target, err)
	}
	return nil
}
