//go:build linux

package lab

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// A hierarchy is one mounted cgroup tree: several with cgroup v1, one with v2.
type hierarchy struct {
	mountPoint, kind, options string
	// current is the directory of this process's cgroup.
	current string
}

func hierarchies() ([]hierarchy, error) {
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return nil, err
	}
	groups, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var found []hierarchy
	for line := range strings.Lines(string(mounts)) {
		fields := strings.Fields(line)
		if len(fields) < 4 || !strings.HasPrefix(fields[2], "cgroup") || !strings.HasPrefix(fields[1], cgroupRoot) {
			continue
		}
		h := hierarchy{mountPoint: fields[1], kind: fields[2], current: fields[1]}
		for group := range strings.Lines(string(groups)) {
			parts := strings.SplitN(strings.TrimSpace(group), ":", 3)
			first, _, _ := strings.Cut(parts[1], ",")
			if h.kind != "cgroup" || !slices.Contains(strings.Split(fields[3], ","), first) {
				continue
			}
			h.options = parts[1]
			// Staying below our own cgroup keeps the hosts within any limit set on us. With v2
			// that cannot be: a cgroup that holds processes hands no controller to its children.
			if dir := filepath.Join(h.mountPoint, parts[2]); exists(dir) {
				h.current = dir
			}
		}
		found = append(found, h)
	}
	return found, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// cgroup names the host's cgroup. The name starts with the sandbox's, by which it is removed.
func (h *Host) cgroup() string {
	return strings.Join([]string{filepath.Base(scratch()), filepath.Base(h.lab.dir), h.Name}, "-")
}

// joinCgroups moves a process into the named cgroup of every hierarchy, making it if need be.
func joinCgroups(name string, pid int) error {
	all, err := hierarchies()
	if err != nil {
		return err
	}
	for _, h := range all {
		dir := filepath.Join(h.current, name)
		if err := h.create(dir); err != nil {
			return err
		}
		if h.kind == "cgroup2" && exists(filepath.Join(dir, "init")) {
			dir = filepath.Join(dir, "init")
		}
		if err := writeFile(filepath.Join(dir, "cgroup.procs"), strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}

func (h hierarchy) create(dir string) error {
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil || !strings.Contains(h.options, "cpuset") {
		return err
	}
	// A new v1 cpuset has no processors and no memory.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(h.current, name))
		if err != nil {
			return err
		}
		if err := writeFile(filepath.Join(dir, name), string(value)); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroups gives a booting host a fresh /sys, in which its cgroups are the roots.
func mountCgroups() error {
	all, err := hierarchies()
	if err != nil {
		return err
	}
	// This is the first thread, so /proc/1/ns/cgroup follows.
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return err
	}
	// Merely covered, the machine's trees would still be in the mount table, where runc finds them.
	if err := errors.Join(unix.Unmount("/sys", unix.MNT_DETACH), mount("sysfs", "/sys", "sysfs", 0, "")); err != nil {
		return err
	}
	if len(all) == 1 && all[0].mountPoint == cgroupRoot {
		return mountUnifiedCgroup()
	}
	if err := mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, h := range all {
		if err := errors.Join(os.Mkdir(h.mountPoint, 0o755), mount(h.kind, h.mountPoint, h.kind, 0, h.options)); err != nil {
			return err
		}
	}
	return nil
}

// mountUnifiedCgroup leaves the root empty of processes, so that it can hand controllers to pods.
func mountUnifiedCgroup() error {
	if err := mount("cgroup2", cgroupRoot, "cgroup2", 0, ""); err != nil {
		return err
	}
	if err := writeFile(cgroupRoot+"/init/cgroup.procs", "1"); err != nil {
		return err
	}
	controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(controllers)) {
		if err := writeFile(cgroupRoot+"/cgroup.subtree_control", "+"+controller); err != nil {
			return err
		}
	}
	return nil
}

// removeCgroups removes the cgroups whose names match a pattern. Their processes must have ended.
func removeCgroups(pattern string) error {
	all, err := hierarchies()
	for _, h := range all {
		dirs, _ := filepath.Glob(filepath.Join(h.current, pattern)) // fails only on a malformed pattern
		for _, dir := range dirs {
			err = errors.Join(err, removeCgroup(dir))
		}
	}
	return err
}

func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
