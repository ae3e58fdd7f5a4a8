package snapshot

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/etcdfile"
)

const partialSuffix = ".partial"

// directory holds snapshots as files. What else it puts there is hidden.
type directory string

func (d directory) path(name string) string { return filepath.Join(string(d), name) }

func (d directory) marker(name string) string { return d.path("." + name + ".on-demand") }

func (d directory) describe(name string) (File, error) {
	_, created, ok := parseName(name)
	info, err := os.Stat(d.path(name))
	if err != nil || !ok || !info.Mode().IsRegular() {
		return File{}, cmp.Or(err, fs.ErrNotExist)
	}
	return File{Name: name, Location: "file://" + d.path(name), Size: info.Size(), Created: created}, nil
}

func (d directory) list(context.Context) ([]File, error) {
	entries, err := os.ReadDir(string(d))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var files []File
	for _, entry := range entries {
		if file, err := d.describe(entry.Name()); err == nil {
			files = append(files, file)
		}
	}
	return files, nil
}

func (d directory) remove(_ context.Context, name string) error {
	if err := os.Remove(d.path(name)); err != nil {
		return err
	}
	return os.RemoveAll(d.marker(name))
}

func (d directory) onDemand(_ context.Context, name string) (bool, error) {
	_, err := os.Stat(d.marker(name))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func (d directory) whole(ctx context.Context, name string) (bool, error) {
	err := etcdfile.VerifySnapshot(ctx, d.path(name), nil)
	if err == nil || etcdfile.IsDamage(err) {
		return err == nil, nil
	}
	return false, cmp.Or(ctx.Err(), errUnchecked)
}

// freeName never returns a name in use: two snapshots within a second are dated a second apart.
func (d directory) freeName(series string, now time.Time) string {
	for ; ; now = now.Add(time.Second) {
		name := fileName(series, now)
		_, plainErr := os.Lstat(d.path(name))
		if _, zipErr := os.Lstat(d.path(name + zipSuffix)); plainErr != nil && zipErr != nil {
			return name
		}
	}
}

// removePartials removes what a crash left of this node's saves. Other servers may share the directory.
func (d directory) removePartials(node string) {
	entries, _ := os.ReadDir(string(d)) // the save that follows reports a directory that is unusable
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") && strings.HasSuffix(entry.Name(), "@"+node+partialSuffix) {
			_ = os.Remove(d.path(entry.Name()))
		}
	}
}

// A partialFile is a snapshot that is not yet under its name.
type partialFile struct {
	dir  directory
	name string
	file *os.File
}

func (d directory) begin(s Settings) (*partialFile, error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, err
	}
	d.removePartials(s.Node)
	name := d.freeName(s.series(), time.Now())
	if s.EtcdSnapshotCompress {
		name += zipSuffix
	}
	file, err := os.CreateTemp(string(d), ".*@"+s.Node+partialSuffix)
	return &partialFile{dir: d, name: name, file: file}, err
}

func (f *partialFile) fill(ctx context.Context, db datastore.Database, report etcdfile.Reporter) error {
	entry, zipped := strings.CutSuffix(f.name, zipSuffix)
	if !zipped {
		entry = ""
	}
	return etcdfile.WriteSnapshot(f.file, db, entry, etcdfile.NewMeter(ctx, "saving", db.Size(), report))
}

// publish gives the file its name, once it is on disk and reads back whole.
func (f *partialFile) publish(ctx context.Context, markOnDemand bool, report etcdfile.Reporter) (File, error) {
	synced := make(chan error, 1)
	go func() { synced <- f.file.Sync() }()
	err := errors.Join(etcdfile.VerifySnapshot(ctx, f.file.Name(), report), <-synced, f.file.Close())
	if err == nil && markOnDemand {
		err = atomicfile.Write(f.dir.marker(f.name), nil, 0o600)
	}
	if err == nil {
		err = os.Rename(f.file.Name(), f.dir.path(f.name))
	}
	if err == nil {
		err = atomicfile.SyncDir(string(f.dir))
	}
	if err != nil {
		return File{}, err
	}
	return f.dir.describe(f.name)
}

// discard does nothing after publish.
func (f *partialFile) discard() {
	_ = f.file.Close()
	_ = os.Remove(f.file.Name())
}
