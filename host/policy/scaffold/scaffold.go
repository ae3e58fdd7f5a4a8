// Package scaffold writes a new policy project.
package scaffold

import (
	"bytes"
	"cmp"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/postern-project/postern/sdk"
)

// The suffix keeps go from taking the template for part of this module.
//
//go:embed all:template
var template embed.FS

const (
	templateSuffix = ".tmpl"
	placeholder    = "POLICY_NAME"
	sdkDir         = "postern-sdk"
	// Go 1.24 is the first that can export functions from WASM.
	sdkModule = "module github.com/postern-project/postern\n\ngo 1.24\n"
)

var validName = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?$`)

// Write makes a project in dir, which must be absent or empty, and returns the
// policy's name. The project holds a copy of the SDK, so it builds offline.
func Write(dir string) (name string, err error) {
	absolute, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if name = filepath.Base(absolute); dir == "" || !validName.MatchString(name) || strings.HasSuffix(name, ".wasm") {
		return "", fmt.Errorf("%q cannot name a policy; use up to 64 letters, digits, dots and dashes, without .wasm, such as no-ssh", dir)
	}
	if entries, err := os.ReadDir(dir); len(entries) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("%s exists and is not an empty folder; choose another name", dir)
	}
	write := func(file string, content []byte) error {
		target := filepath.Join(dir, file)
		return cmp.Or(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, content, 0o644))
	}
	return name, cmp.Or(
		write(path.Join(sdkDir, "go.mod"), []byte(sdkModule)),
		eachFile(template, func(file string, content []byte) error {
			return write(strings.TrimSuffix(path.Base(file), templateSuffix), bytes.ReplaceAll(content, []byte(placeholder), []byte(name)))
		}),
		eachFile(sdk.Source, func(file string, content []byte) error {
			if strings.HasSuffix(file, "_test.go") || file == "source.go" {
				return nil
			}
			return write(path.Join(sdkDir, "sdk", file), content)
		}))
}

func eachFile(tree fs.FS, visit func(file string, content []byte) error) error {
	return fs.WalkDir(tree, ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(tree, file)
		if err != nil {
			return err
		}
		return visit(file, content)
	})
}
