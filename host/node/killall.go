//go:build linux

package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/host/process"
)

// Killed says what KillAll did.
type Killed struct {
	// Ran is false if the data directory has run no node since the machine started or KillAll last ran.
	Ran    bool
	Pods   int
	Mounts int
	// Network is false if a node with another data directory has since taken over the links and rules.
	Network bool
	// Warnings are failures of an orderly stop, which force then made up for.
	Warnings []error
}

// KillAll stops the pods of the node that used a data directory, and removes its
// mounts, links and rules. It deletes nothing in the directory or in any volume.
// After an error it can be called again.
func KillAll(ctx context.Context, dataDir string) (Killed, error) {
	if os.Geteuid() != 0 {
		return Killed{}, errors.New("killall needs root: run it with sudo")
	}
	l := newLayout(datadir.Dir(dataDir))
	// The pods of a directory that was deleted must still be stoppable.
	if exists(l.data.Path("format")) {
		lock, err := datadir.Open(dataDir)
		if errors.Is(err, datadir.ErrInUse) {
			return Killed{}, fmt.Errorf("postern is still running in %s and would start the pods again: stop it first (systemctl stop postern-server, or postern-agent)", dataDir)
		}
		if err != nil {
			return Killed{}, err
		}
		defer func() { _ = lock.Close() }()
	} else if !exists(l.run) {
		return Killed{}, fmt.Errorf("%s is not a Postern data directory: give the node's with --data-dir", dataDir)
	}
	f, err := l.readRecord()
	if errors.Is(err, fs.ErrNotExist) {
		return Killed{}, nil
	}
	if err != nil {
		return Killed{}, err
	}
	extendPath()
	k := Killed{Ran: true, Network: l.isCurrent()}
	return k.remove(ctx, l, f)
}

func (k Killed) remove(ctx context.Context, l layout, f runRecord) (Killed, error) {
	var err error
	// Another runtime's pods can be told from a later node's only while the kubelet's directory is ours.
	if f.RuntimeSocket == "" || k.Network {
		k.Pods, err = stopPods(ctx, l, f)
	}
	switch {
	case ctx.Err() != nil:
		return k, ctx.Err()
	case err != nil && f.RuntimeSocket != "":
		return k, err // its processes are not ours to kill
	case err != nil:
		k.Warnings = append(k.Warnings, err)
	}
	if err := killShims(ctx, l.containerdSocket()); err != nil {
		return k, err
	}
	roots := []string{l.run}
	if k.Network {
		roots = append(roots, filepath.Join(f.KubeletRoot, "pods"), filepath.Join(f.KubeletRoot, "plugins"))
	}
	if k.Mounts, err = unmountUnder(roots); err != nil {
		return k, err
	}
	if k.Network {
		if f.KubeProxy != "" {
			// This is for its nftables and IPVS modes. It also reports the modes that were not in use as failures.
			_, _ = process.Output(ctx, nil, f.KubeProxy, "--cleanup")
		}
		if err := podnet.Remove(ctx); err != nil {
			return k, err
		}
		_ = os.Remove(filepath.Join(systemCNIDir, cniFileName))
		_ = os.Remove(currentLink)
	}
	// Only now that nothing is mounted under it can this not reach into a container or a volume.
	return k, os.RemoveAll(l.run)
}

// stopPods goes through the runtime, which runs each container's stop signal and removes its cgroups.
func stopPods(ctx context.Context, l layout, f runRecord) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	client, err := dialRuntime(cmp.Or(f.RuntimeSocket, l.containerdSocket()))
	if err != nil {
		return 0, err
	}
	defer client.close()
	if f.RuntimeSocket != "" {
		return client.stopPods(ctx, func(uid string) bool { return uid != "" && exists(filepath.Join(f.KubeletRoot, "pods", uid)) })
	}
	if !exists(l.containerdConfig()) {
		return 0, fmt.Errorf("%s is gone", l.containerdConfig())
	}
	containerd, err := process.NewSupervisor(l.run, slog.New(slog.DiscardHandler)).Start(containerdSpec(l))
	if err != nil {
		return 0, err
	}
	defer func() { _ = containerd.Stop(ctx) }()
	if err := containerd.WaitReady(ctx, client.ready); err != nil {
		return 0, err
	}
	return client.stopPods(ctx, func(string) bool { return true })
}
