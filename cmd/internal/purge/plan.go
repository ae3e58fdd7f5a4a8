//go:build linux

// Package purge removes what Postern stored on a host, and nothing else. Snapshots stay.
package purge

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/postern-project/postern/cmd/internal/lastrun"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/node"
)

// A Plan says what a purge removes and what it keeps.
type Plan struct {
	Remove []Group
	// Keep lists what stays, in the data directory and where Postern may have written outside it.
	Keep []string
	// Snapshots counts those on this host. Elsewhere is set if S3, an external etcd or a missing directory may hold data too.
	Snapshots int
	Elsewhere bool
	// TokensTo is the directory that the server token moves to, since that data is useless without it. Empty if the token is removed.
	TokensTo string

	dir datadir.Dir
}

// A Group is the paths of one Kind.
type Group struct {
	Kind  Kind
	Paths []string
}

// New changes nothing. It fails if the directory is not Postern's, or is in use.
func New(cfg *config.Config) (*Plan, error) {
	p := &Plan{dir: datadir.Dir(cfg.DataDir)}
	lock, err := p.lock()
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	settings := append(lastrun.LastStart(p.dir).Settings, cfg.Settings()...)
	p.findSnapshots(settings)
	if (p.Snapshots > 0 || p.Elsewhere) && len(p.glob(openSnapshots)) > 0 {
		p.TokensTo = p.dir.Path("server", fmt.Sprint("snapshot-tokens-", time.Now().Unix()))
	}
	pods, unsure := node.PodFiles(p.dir)
	if len(pods) > 0 {
		p.Remove = append(p.Remove, Group{Pods, pods})
	}
	for _, s := range stored {
		paths := p.glob(s.patterns)
		// Only a server whose data directory is the default one writes there.
		if kubeconfig := filepath.Join(filepath.Dir(config.DefaultFile), "postern.yaml"); s.kind == Credentials && cfg.DataDir == config.SystemDataDir && exists(p.dir.TLS()) && exists(kubeconfig) {
			paths = append(paths, kubeconfig)
		}
		if len(paths) > 0 {
			p.Remove = append(p.Remove, Group{s.kind, paths})
		}
	}
	p.Keep = append(p.others(string(p.dir)), unsure...)
	for _, s := range settings {
		if s.Key == "write-kubeconfig" || s.Key == "access-log" || s.Key == "etcd-snapshot-dir" {
			p.Keep = append(p.Keep, s.Values...)
		}
	}
	p.Keep = slices.DeleteFunc(p.Keep, func(path string) bool { return !exists(path) || slices.Contains(p.paths(), path) })
	p.Keep = slices.Compact(slices.Sorted(slices.Values(p.Keep)))
	return p, nil
}

func (p *Plan) lock() (*datadir.Lock, error) {
	if _, err := os.Stat(p.dir.Path("format")); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is not a Postern data directory, or was purged already; nothing was removed", p.dir)
	}
	lock, err := datadir.Open(string(p.dir))
	if errors.Is(err, datadir.ErrInUse) {
		return nil, fmt.Errorf("postern is still running in %s: stop it first (systemctl stop postern-server, or postern-agent)", p.dir)
	}
	return lock, err
}

func (p *Plan) findSnapshots(settings []config.Setting) {
	dirs := []string{p.dir.Snapshots()}
	for _, s := range settings {
		switch s.Key {
		case "etcd-s3", "datastore-endpoint":
			p.Elsewhere = p.Elsewhere || !slices.Equal(s.Values, []string{"false"})
		case "etcd-snapshot-dir":
			dirs = append(dirs, s.Values...)
		}
	}
	for _, dir := range slices.Compact(slices.Sorted(slices.Values(dirs))) {
		entries, _ := os.ReadDir(dir)
		found := len(slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.IsDir() || strings.HasPrefix(e.Name(), ".") }))
		// It may be a share that is not mounted now.
		p.Snapshots, p.Elsewhere = p.Snapshots+found, p.Elsewhere || found == 0 && dir != p.dir.Snapshots()
	}
}

// glob also finds the temporary files that a power cut left of a write.
func (p *Plan) glob(patterns string) (paths []string) {
	for pattern := range strings.FieldsSeq(patterns) {
		folder, name := filepath.Split(pattern)
		for _, pattern := range []string{folder + "." + name + ".[0-9]*", pattern} {
			found, _ := fs.Glob(os.DirFS(string(p.dir)), pattern)
			for _, path := range found {
				// Postern makes no links here, so one and whatever it leads to are the operator's.
				if info, err := os.Lstat(p.dir.Path(path)); err == nil && info.Mode()&fs.ModeSymlink == 0 {
					paths = append(paths, p.dir.Path(path))
				}
			}
		}
	}
	return paths
}

func (p *Plan) paths() (all []string) {
	for _, group := range p.Remove {
		all = append(all, group.Paths...)
	}
	return all
}

// others returns the outermost paths in dir under which nothing is removed, but for empty directories.
func (p *Plan) others(dir string) (kept []string) {
	entries, _ := os.ReadDir(dir)
	removed := p.paths()
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch inside, err := os.ReadDir(path); {
		case slices.Contains(removed, path), err == nil && len(inside) == 0:
		case slices.ContainsFunc(removed, func(r string) bool { return strings.HasPrefix(r, path+"/") }):
			kept = append(kept, p.others(path)...)
		default:
			kept = append(kept, path)
		}
	}
	return kept
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
