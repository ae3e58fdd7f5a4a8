package manifests

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	maxFiles = 1000
	// maxEntries bounds the names of any kind that one scan looks at.
	maxEntries = 10_000
	skipSuffix = ".skip"
)

// A listing is one look at the folder. Its paths are relative to that, with slashes.
type listing struct {
	files   map[string]fs.FileInfo
	skipped map[string]bool
	// faults has what could not be looked at, so a file that is not listed may still be there.
	faults  map[string]error
	entries int
}

// scan follows symbolic links, and leaves out what starts with a dot.
func scan(dir string) *listing {
	l := &listing{files: map[string]fs.FileInfo{}, skipped: map[string]bool{}, faults: map[string]error{}}
	l.visit(dir, ".", nil)
	return l
}

func isManifest(name string) bool {
	return slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(path.Ext(name)))
}

func (l *listing) visit(root, name string, parents []fs.FileInfo) {
	if hidden, ok := strings.CutSuffix(name, skipSuffix); ok {
		l.skipped[hidden] = true
		return
	}
	full := filepath.Join(root, name)
	info, err := os.Stat(full)
	switch {
	case err != nil:
		// A name that has just gone is no fault, but a link to nowhere is.
		if _, missing := os.Lstat(full); !errors.Is(missing, fs.ErrNotExist) && (isManifest(name) || !errors.Is(err, fs.ErrNotExist)) {
			l.faults[name] = err
		}
	case info.IsDir():
		if !slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }) {
			l.enter(root, name, append(parents, info))
		}
	case !isManifest(name):
	case !info.Mode().IsRegular():
		l.faults[name] = errors.New("it is not a regular file")
	case len(l.files) == maxFiles:
		l.faults["."] = fmt.Errorf("there are more than %d manifests, and the later ones are not read; join some files", maxFiles)
	default:
		l.files[name] = info
	}
}

func (l *listing) enter(root, name string, parents []fs.FileInfo) {
	dir, err := os.Open(filepath.Join(root, name))
	if err != nil {
		l.faults[name] = err
		return
	}
	names, err := dir.Readdirnames(maxEntries + 1)
	_ = dir.Close()
	if err != nil && !errors.Is(err, io.EOF) {
		l.faults[name] = err
		return
	}
	// Half a folder might lack a .skip file.
	if l.entries+len(names) > maxEntries {
		l.faults[name] = fmt.Errorf("it is not read, since with it there are more than %d names; move away what is no manifest", maxEntries)
		return
	}
	l.entries += len(names)
	slices.Sort(names)
	for _, child := range names {
		if !strings.HasPrefix(child, ".") {
			l.visit(root, path.Join(name, child), parents)
		}
	}
}

// lacks reports whether the file is known not to be there.
func (l *listing) lacks(file string) bool {
	for name := range l.faults {
		if name == "." || name == file || strings.HasPrefix(file, name+"/") {
			return false
		}
	}
	return l.files[file] == nil
}

func unchanged(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime()) && a.Mode() == b.Mode()
}

// disables reports whether a value of disable names the file, with or without its folder and its extension, or a folder that holds it.
func disables(names []string, file string) bool {
	bare := strings.TrimSuffix(file, path.Ext(file))
	return slices.ContainsFunc(names, func(name string) bool {
		name = path.Clean(name)
		return slices.Contains([]string{file, bare, path.Base(file), path.Base(bare)}, name) || strings.HasPrefix(file, name+"/")
	})
}
