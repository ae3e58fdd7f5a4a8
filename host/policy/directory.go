package policy

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/meter"
)

const (
	extension = ".wasm"
	maxFiles  = 64

	// removalDelay keeps a module in force while its file is removed and written anew.
	removalDelay = time.Second
	// timestampResolution is how far apart two writes must be for every file system
	// to give them different times.
	timestampResolution = 2 * time.Second
)

// directory remembers the plugins directory, so that a scan of an unchanged
// one reads no file.
type directory struct {
	files map[string]*file // by module name
}

type file struct {
	content
	stamp   stamp     // zero if the file must be read again
	missing time.Time // since when; zero while it is there
}

// stamp has the inode's change time, which cp -p and rsync cannot set back.
type stamp struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

// scan updates d.files. After an error they are as they were. With signed, it reads their signatures too.
func (d *directory) scan(dir string, chosen, signed bool) error {
	paths, err := listModules(dir, chosen)
	if err != nil {
		return err
	}
	files := make(map[string]*file, len(paths))
	for name, path := range paths {
		if files[name] = readIfChanged(path, d.files[name]); signed {
			files[name].ReadSignatures(path)
		}
	}
	for name, f := range d.files {
		if files[name] != nil {
			continue
		}
		if f.missing.IsZero() {
			f.missing = time.Now()
		}
		if time.Since(f.missing) < removalDelay {
			files[name] = f
		}
	}
	d.files = files
	return nil
}

// listModules returns the path of each module, by name.
func listModules(dir string, chosen bool) (map[string]string, error) {
	// A server without root need not be able to see into /etc/postern.
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) && !chosen {
		return map[string]string{}, nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, fmt.Errorf("%s; fix it, or change plugins-dir", plaintext.Line(err.Error(), 512))
	}
	paths := map[string]string{}
	for _, entry := range entries {
		// Hidden names are ConfigMaps' versions, and temporary files.
		if name, ok := strings.CutSuffix(entry.Name(), extension); ok && !strings.HasPrefix(entry.Name(), ".") {
			paths[plaintext.Line(name, 255)] = filepath.Join(dir, entry.Name())
		}
	}
	if len(paths) > maxFiles {
		return nil, fmt.Errorf("%s holds %d modules, and the limit is %d; remove some", dir, len(paths), maxFiles)
	}
	return paths, nil
}

func readIfChanged(path string, known *file) *file {
	var stat unix.Stat_t
	f := &file{}
	if unix.Stat(path, &stat) == nil && time.Since(time.Unix(stat.Ctim.Unix())).Abs() > timestampResolution {
		f.stamp = stamp{stat.Ino, stat.Size, stat.Ctim}
	}
	if known != nil && known.err == nil && f.stamp != (stamp{}) && f.stamp == known.stamp {
		f.content = known.content
		return f
	}
	binary, err := ReadFile(path)
	if f.content = newContent(artifact.Artifact{Binary: binary}, err); known != nil && known.err == nil && known.sum == f.sum {
		f.content = known.content // the chain holds these bytes already
	}
	return f
}

// ReadFile reads a module's file. It does not hang on a pipe, nor read more than
// a module may hold. An error reads as a sentence about the module.
func ReadFile(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, unreadable(err)
	}
	defer f.Close()
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, unreadable(err)
	case !info.Mode().IsRegular():
		return nil, errors.New("it is not a regular file")
	case info.Size() > meter.MaxSize:
		return nil, meter.ErrTooLarge
	}
	binary := make([]byte, info.Size())
	if _, err := io.ReadFull(f, binary); err != nil {
		return nil, unreadable(err)
	}
	return binary, nil
}

func unreadable(err error) error {
	if cause := errors.Unwrap(err); cause != nil {
		err = cause // without the path, which the caller names
	}
	return fmt.Errorf("it cannot be read: %w", err)
}
