//go:build linux

package lab

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// An Image is busybox and more, for a test that needs more than [Host.AddImage].
type Image struct {
	Name    string
	Program string   // the entry point, if any
	Command []string // the default command, if any
	// Files gives, for a path in the image, the file on this machine to put there. It may replace one of busybox's.
	Files map[string]string
}

// AddTo gives a [Lab.NodeHost] the image, which postern imports when it next starts.
func (i Image) AddTo(t T, h *Host) {
	t.Helper()
	built := image{name: i.Name, busybox: busyboxIn(NodeTools.Path(t)), program: i.Program, command: i.Command, files: i.Files}
	must(t, "making image "+i.Name, built.write(h.imageDir()))
}

// An image is made from programs on this machine, so that no registry is needed.
type image struct {
	name    string
	busybox string
	program string            // the entry point, if any
	command []string          // the default command, if any
	files   map[string]string // see [Image.Files]
}

// write saves the image in dir, in the format of `docker save`.
func (i image) write(dir string) error {
	layer, err := i.layer()
	if err != nil {
		return err
	}
	process := map[string][]string{"Env": {"PATH=/bin:/"}, "Cmd": i.command}
	if i.program != "" {
		process["Entrypoint"] = []string{"/" + filepath.Base(i.program)}
	}
	config, configErr := json.Marshal(map[string]any{
		"architecture": runtime.GOARCH,
		"os":           "linux",
		"config":       process,
		"rootfs":       map[string]any{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer))}},
	})
	manifest, manifestErr := json.Marshal([]map[string]any{{"Config": "config.json", "RepoTags": []string{i.name}, "Layers": []string{"layer.tar"}}})

	a := newArchive()
	a.file("layer.tar", layer)
	a.file("config.json", config)
	a.file("manifest.json", manifest)
	data, err := a.finish()
	if err := errors.Join(configErr, manifestErr, err, os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, unsafeInFileName.ReplaceAllString(i.name, "_")+".tar"), data, 0o644)
}

func (i image) layer() ([]byte, error) {
	applets, err := exec.Command(i.busybox, "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --list: %w", i.busybox, err)
	}
	a := newArchive()
	a.add(&tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}, nil)
	a.program("bin/busybox", i.busybox)
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			a.add(&tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/" + applet, Linkname: "busybox", Mode: 0o777}, nil)
		}
	}
	if i.program != "" {
		a.program(filepath.Base(i.program), i.program)
	}
	for _, name := range slices.Sorted(maps.Keys(i.files)) {
		a.copy(strings.TrimPrefix(name, "/"), i.files[name])
	}
	return a.finish()
}

// An archive is a tar file in memory, which keeps its errors for finish.
type archive struct {
	data   bytes.Buffer
	writer *tar.Writer
	err    error
}

func newArchive() *archive {
	a := &archive{}
	a.writer = tar.NewWriter(&a.data)
	return a
}

func (a *archive) add(header *tar.Header, content []byte) {
	a.err = errors.Join(a.err, a.writer.WriteHeader(header))
	_, err := a.writer.Write(content)
	a.err = errors.Join(a.err, err)
}

func (a *archive) file(name string, content []byte) {
	a.add(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}, content)
}

func (a *archive) copy(name, path string) {
	content, err := os.ReadFile(path)
	a.err = errors.Join(a.err, err)
	a.file(name, content)
}

// program adds a program and the shared libraries that it loads.
func (a *archive) program(name, path string) {
	a.copy(name, path)
	libraries, _ := exec.Command("ldd", path).Output() // fails for a static program
	for word := range strings.FieldsSeq(string(libraries)) {
		if filepath.IsAbs(word) {
			a.copy(filepath.Clean(word)[1:], word)
		}
	}
}

func (a *archive) finish() ([]byte, error) {
	err := errors.Join(a.err, a.writer.Close())
	return a.data.Bytes(), err
}
