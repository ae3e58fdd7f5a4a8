//go:build linux

package node

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// killShims ends the shims of the containerd at socket, and all below them.
// A shim adopts its containers' orphans, so it goes last.
func killShims(ctx context.Context, socket string) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		shims, below, err := shimProcesses(socket)
		if err != nil || len(shims) == 0 {
			return struct{}{}, backoff.Permanent(err)
		}
		if len(below) == 0 {
			below = shims
		}
		for _, pid := range below {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		return struct{}{}, fmt.Errorf("processes %v do not end, perhaps for a volume that hangs; run killall again, or reboot", below)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(30*time.Second))
	return err
}

func shimProcesses(socket string) (shims, below []int, err error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, nil, err
	}
	children := map[int][]int{}
	for _, p := range all {
		stat, err := p.Stat()
		if err != nil || stat.State == "Z" {
			continue // it has ended
		}
		children[stat.PPID] = append(children[stat.PPID], p.PID)
		if args, _ := p.CmdLine(); len(args) > 0 && strings.HasPrefix(filepath.Base(args[0]), "containerd-shim") && slices.Contains(args, socket) {
			shims = append(shims, p.PID)
		}
	}
	for queue := slices.Clone(shims); len(queue) > 0; queue = queue[1:] {
		below = append(below, children[queue[0]]...)
		queue = append(queue, children[queue[0]]...)
	}
	return shims, below, nil
}

// unmountUnder detaches every mount below the roots, innermost first, and fails if one stays.
func unmountUnder(roots []string) (int, error) {
	count := 0
	for _, root := range roots {
		root, err := filepath.EvalSymlinks(root)
		if err != nil {
			continue // nothing is mounted under what is not there
		}
		below := func(m *mountinfo.Info) (skip, stop bool) { return !strings.HasPrefix(m.Mountpoint, root+"/"), false }
		mounts, err := mountinfo.GetMounts(below)
		if err != nil {
			return count, err
		}
		// Unmounting a shared copy of a host's directory would also unmount what lies under the original.
		for _, m := range mounts {
			if slices.ContainsFunc(mounts, func(o *mountinfo.Info) bool { return o.Parent == m.ID }) {
				_ = unix.Mount("", m.Mountpoint, "", unix.MS_REC|unix.MS_SLAVE, "")
			}
		}
		var errs []error
		for _, m := range slices.Backward(mounts) {
			if err := unix.Unmount(m.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
				errs = append(errs, err)
			}
		}
		left, err := mountinfo.GetMounts(below)
		if err != nil {
			return count, err
		}
		if len(left) > 0 {
			return count, fmt.Errorf("%s stays mounted (%w): unmount it, and run killall again", left[0].Mountpoint, errors.Join(errs...))
		}
		count += len(mounts)
	}
	return count, nil
}
