//go:build linux

package purge

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/postern-project/postern/host/atomicfile"
)

// Run carries the plan out. The pods must have been stopped. After an error a new plan removes the rest.
func (p *Plan) Run() error {
	lock, err := p.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	paths := p.paths()
	if err := refuseMounts(paths); err != nil {
		return err
	}
	if err := p.moveTokens(); err != nil {
		return fmt.Errorf("keep the server token for the snapshots: %w; nothing was removed", err)
	}
	for _, path := range paths {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	p.removeEmpty(string(p.dir), 3)
	return nil
}

// refuseMounts keeps a removal from reaching into a volume.
func refuseMounts(paths []string) error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, path := range paths {
		folder, err := filepath.EvalSymlinks(filepath.Dir(path))
		if err != nil {
			continue // it is gone
		}
		path = filepath.Join(folder, filepath.Base(path))
		for _, m := range mounts {
			if strings.HasPrefix(m.Mountpoint+"/", path+"/") {
				return fmt.Errorf("%s is mounted, and may hold what is not Postern's; nothing was removed: unmount it, and purge again", m.Mountpoint)
			}
		}
	}
	return nil
}

// moveTokens takes them from where the first start of another cluster would replace them.
func (p *Plan) moveTokens() error {
	if p.TokensTo == "" {
		return nil
	}
	if err := os.MkdirAll(p.TokensTo, 0o700); err != nil {
		return err
	}
	for _, path := range p.glob(openSnapshots) {
		name := strings.ReplaceAll(strings.TrimPrefix(path, p.dir.Server()+"/"), "/", "-")
		if err := os.Rename(path, filepath.Join(p.TokensTo, name)); err != nil {
			return err
		}
	}
	return errors.Join(atomicfile.SyncDir(p.TokensTo), atomicfile.SyncDir(p.dir.Server()))
}

// removeEmpty removes dir if it holds nothing but empty directories, to that depth. It follows no link.
func (p *Plan) removeEmpty(dir string, depth int) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if depth > 0 && entry.IsDir() && entry.Name() != "lost+found" && !slices.Contains(p.Keep, path) {
			p.removeEmpty(path, depth-1)
		}
	}
	_ = syscall.Rmdir(dir)
}
