//go:build linux

// Package policy tests custom policies against the built postern: their tools,
// their examples, and how a running server loads and contains them.
package policy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const wasmBuild = "GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared"

var (
	// goModules is a folder with the examples that are in Go, and the test's own modules.
	goModules = lab.NewNeed("policies in Go", func(scratch string) (string, error) {
		_, err := shell(`for source in plugins/*/main.go integration/policy/testdata/*/main.go; do
			dir=${source%/*}; `+wasmBuild+` -o "$1/${dir##*/}.wasm" "./$dir"; done`, scratch)
		return scratch, err
	})

	// cModule is empty on a machine that has no way to compile it.
	cModule = lab.NewNeed("the policy in C", func(scratch string) (string, error) {
		if _, err := shell("command -v micromamba || command -v wasm-ld"); err != nil {
			return "", nil
		}
		tools, err := clangDir()
		if err != nil {
			return "", err
		}
		module := filepath.Join(scratch, "port-guard.wasm")
		_, err = shell(`PATH="$1:$PATH" make -C plugins/port-guard OUT="$2"`, tools, module)
		return module, err
	})

	// goEnvironment lets a lab host, which inherits nothing, run this go with its build cache.
	goEnvironment = lab.NewNeed("go's environment", func(string) (string, error) {
		return shell(`printf '%s\n' "PATH=$(go env GOROOT)/bin:/usr/bin:/bin" "GOCACHE=$(go env GOCACHE)" "GOFLAGS=$(go env GOFLAGS)" CGO_ENABLED=0`)
	})
)

func TestMain(m *testing.M) {
	lab.Main(m, goModules, cModule, goEnvironment, registryProgram, cosignProgram)
}

func shell(script string, args ...string) (string, error) {
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	var complaints strings.Builder
	cmd.Dir, cmd.Stderr = lab.Checkout(), &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", script, err, complaints.String())
	}
	return strings.TrimSpace(string(out)), nil
}

func clangDir() (string, error) {
	if linker, err := shell("command -v clang >/dev/null && command -v wasm-ld"); err == nil {
		return filepath.Dir(linker), nil
	}
	dir, err := lab.Cached("conda-clang", func(dir string) error {
		_, err := shell(`micromamba create --yes --quiet --prefix "$1/env" --channel conda-forge clang lld`, dir)
		return err
	})
	return filepath.Join(dir, "env", "bin"), err
}

// modulePath returns the compiled form of an example or of a module in testdata.
func modulePath(t testing.TB, name string) string {
	t.Helper()
	if name != "port-guard" {
		return filepath.Join(goModules.Path(t), name+".wasm")
	}
	if cModule.Path(t) == "" {
		lab.Skip(t, "the policy in C needs clang and wasm-ld, or micromamba to fetch them")
	}
	return cModule.Path(t)
}

func read(t testing.TB, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return content
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q lacks %q", text, part)
		}
	}
}
