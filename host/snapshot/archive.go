package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/etcdfile"
)

// A destination is somewhere that snapshots are kept.
type destination interface {
	list(ctx context.Context) ([]File, error)
	remove(ctx context.Context, name string) error
	// onDemand reports whether a snapshot named like a scheduled one was saved by hand.
	onDemand(ctx context.Context, name string) (bool, error)
}

// An Archive is one server's snapshot directory, and its S3 folder if it has one.
type Archive struct {
	settings Settings
	local    directory
	remote   *bucket      // nil without etcd-s3
	checked  checkedFiles // nil outside a Saver
	// noSecret says why there is no remote although etcd-s3 is set. A local file can still be opened.
	noSecret error
}

// NewArchive touches neither the directory nor the network.
func NewArchive(s Settings) (a *Archive, err error) {
	a = &Archive{local: directory(s.EtcdSnapshotDir)}
	if a.settings, a.noSecret = s.withSecret(); s.EtcdS3 && a.noSecret == nil {
		a.remote, err = newBucket(a.settings)
	}
	return a, err
}

func (a *Archive) destinations() []destination {
	if a.remote == nil {
		return []destination{a.local}
	}
	return []destination{a.local, a.remote}
}

// List returns every server's snapshots, oldest first. With an error it still returns those that it found.
func (a *Archive) List(ctx context.Context) (all []File, err error) {
	for _, p := range a.destinations() {
		files, listErr := p.list(ctx)
		all, err = append(all, files...), errors.Join(err, listErr)
	}
	slices.SortFunc(all, oldestFirst)
	return all, errors.Join(err, a.noSecret)
}

// Delete removes the snapshots with the given names or locations. If one is unknown it removes none.
func (a *Archive) Delete(ctx context.Context, names []string) ([]File, error) {
	if a.noSecret != nil {
		return nil, a.noSecret
	}
	destinations := a.destinations()
	matched, unknown := make([][]File, len(destinations)), slices.Clone(names)
	for i, p := range destinations {
		files, err := p.list(ctx)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			if named := func(name string) bool { return name == file.Name || name == file.Location }; slices.ContainsFunc(names, named) {
				matched[i], unknown = append(matched[i], file), slices.DeleteFunc(unknown, named)
			}
		}
	}
	if len(unknown) > 0 {
		return nil, fmt.Errorf("there is no snapshot %.200q, so nothing was deleted; postern etcd-snapshot ls lists them", unknown[0])
	}
	var deleted []File
	for i, p := range destinations {
		removed, err := removeAll(ctx, p, matched[i])
		if deleted = append(deleted, removed...); err != nil {
			return deleted, err
		}
	}
	return deleted, nil
}

func removeAll(ctx context.Context, p destination, files []File) ([]File, error) {
	for i, file := range files {
		if err := p.remove(ctx, file.Name); err != nil {
			return files[:i], err
		}
	}
	return files, nil
}

// Open returns the path of an uncompressed snapshot whose checksum and pages are right. It
// may put files in the directory scratch. Name is a path, a location as List
// gives it, or a bare name: of an object with etcd-s3, and otherwise of a file
// in the working directory or the snapshot directory.
func (a *Archive) Open(ctx context.Context, name, scratch string, report etcdfile.Reporter) (string, error) {
	path, err := a.fetch(ctx, name, directory(scratch), report)
	if err != nil {
		return "", err
	}
	plain, err := etcdfile.UnpackVerified(ctx, path, scratch, report)
	switch {
	case errors.As(err, new(*etcdfile.PageError)):
		return "", fmt.Errorf("snapshot %s is damaged: %w; it was already so when it was saved, so use an earlier one, or another server's", name, err)
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("snapshot %s does not exist; postern etcd-snapshot ls lists them", name)
	case err != nil:
		return "", fmt.Errorf("snapshot %s: %w", name, err)
	}
	return plain, nil
}

func (a *Archive) fetch(ctx context.Context, name string, scratch directory, report etcdfile.Reporter) (string, error) {
	if a.noSecret != nil && (strings.HasPrefix(name, "s3://") || !strings.Contains(name, "/")) {
		return "", a.noSecret
	}
	if strings.HasPrefix(name, "s3://") {
		if a.remote == nil || !strings.HasPrefix(name, a.remote.location("")) {
			return "", fmt.Errorf("snapshot %s is not in the configured S3 folder; set etcd-s3, etcd-s3-bucket and etcd-s3-folder", name)
		}
		return a.remote.download(ctx, strings.TrimPrefix(name, a.remote.location("")), scratch, report)
	}
	if strings.Contains(name, "/") {
		return strings.TrimPrefix(name, "file://"), nil
	}
	_, localErr := a.local.describe(name)
	if a.remote != nil {
		path, err := a.remote.download(ctx, name, scratch, report)
		if err != nil && localErr == nil {
			err = fmt.Errorf("%w; for the local copy, give its path: %s", err, a.local.path(name))
		}
		return path, err
	}
	if _, err := os.Lstat(name); err != nil && localErr == nil {
		return a.local.path(name), nil
	}
	return name, nil
}
