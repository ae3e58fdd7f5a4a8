//go:build linux

package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/host/process"
)

// extendPath adds the directories of iptables and runc, which cron and a plain su leave out.
func extendPath() {
	dirs := filepath.SplitList(os.Getenv("PATH"))
	for _, dir := range []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"} {
		if !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	_ = os.Setenv("PATH", strings.Join(dirs, string(filepath.ListSeparator)))
}

// loadModules asks for the kernel modules that do not load on demand.
// Failure means little, since they may be built in; their absence shows when they are used.
func loadModules(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for module, sign := range map[string]string{
		"overlay":      "/sys/module/overlay",
		"br_netfilter": "/proc/sys/net/bridge",
		"nf_conntrack": "/proc/sys/net/netfilter/nf_conntrack_max",
	} {
		if !exists(sign) {
			_, _ = process.Output(ctx, nil, "modprobe", module)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// hasSystemd reports whether systemd runs this machine, and so must be the one to make cgroups.
func hasSystemd() bool { return exists("/run/systemd/system") }

// cgroupControllers returns the controllers that can be used under root, of either version.
func cgroupControllers(root string) []string {
	if text, err := os.ReadFile(filepath.Join(root, "cgroup.controllers")); err == nil {
		return strings.Fields(string(text))
	}
	var names []string
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if exists(filepath.Join(root, entry.Name(), "tasks")) {
			names = append(names, strings.Split(entry.Name(), ",")...)
		}
	}
	return names
}

// canLowerOOMScore tries it: root in a container or a sandbox often cannot, and then no pod would start.
// It must not run while children are being started, which would inherit the trial value.
func canLowerOOMScore() bool {
	const file = "/proc/self/oom_score_adj"
	text, _ := os.ReadFile(file)
	if score, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && score <= -999 {
		return true
	}
	if os.WriteFile(file, []byte("-999"), 0) != nil {
		return false
	}
	_ = os.WriteFile(file, text, 0)
	return true
}

// overlayWorks tries an overlay mount in dir. It fails on another overlay, on NFS and on older ZFS.
// An error, such as a full disk, says nothing about that: a change of snapshotter would cost every container.
func overlayWorks(dir string) (bool, error) {
	trial := filepath.Join(dir, "overlay-trial")
	merged := filepath.Join(trial, "merged")
	clean := func() {
		_ = unix.Unmount(merged, unix.MNT_DETACH)
		_ = os.RemoveAll(trial)
	}
	clean()
	defer clean()
	for _, name := range []string{"lower", "upper", "work", "merged"} {
		if err := os.MkdirAll(filepath.Join(trial, name), 0o700); err != nil {
			return false, err
		}
	}
	options := "lowerdir=" + trial + "/lower,upperdir=" + trial + "/upper,workdir=" + trial + "/work"
	err := unix.Mount("overlay", merged, "overlay", 0, options)
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.ENOMEM) {
		return false, err
	}
	return err == nil, nil
}
