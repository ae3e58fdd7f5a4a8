//go:build linux

// Package release runs today's postern on what the last release wrote, and beside that release.
package release

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const releaseCommit = "3ed5c52"

// buildRelease compiles the release, and the policy in testdata against the release's SDK.
const buildRelease = `set -e
git archive --output="$1/source.tar" --prefix=source/ ` + releaseCommit + `
tar -C "$1" -xf "$1/source.tar"
cp -r integration/release/testdata/policy "$1/source/plugins/abi"
cd "$1/source"
CGO_ENABLED=0 go build -ldflags='-s -w' -o ../postern ./cmd/postern
GOOS=wasip1 GOARCH=wasm go build -ldflags='-s -w' -buildmode=c-shared -o ../policy.wasm ./plugins/abi
rm -r "$1/source" "$1/source.tar"`

var (
	record = flag.Bool("record", false, "have the release write the files in testdata anew")

	released = lab.NewNeed("the released postern", func(string) (string, error) {
		dir, err := lab.Cached("release-"+releaseCommit, func(dir string) error {
			build := exec.Command("sh", "-c", buildRelease, "sh", dir)
			build.Dir = lab.Checkout()
			if out, err := build.CombinedOutput(); err != nil {
				return fmt.Errorf("%w: %s", err, out)
			}
			return nil
		})
		return filepath.Join(dir, "postern"), err
	})

	// bare is a server with nothing but etcd and the API server.
	bare = []string{"--egress-selector-mode=pod", "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--debug=false"}
)

func TestMain(m *testing.M) { lab.Main(m, released, lab.NodeTools) }

func needRelease(t *testing.T) {
	t.Helper()
	if err := released.Err(); err != nil {
		lab.Skip(t, fmt.Sprintf("commit %s cannot be built; in a shallow clone, run git fetch --unshallow: %v", releaseCommit, err))
	}
}

// onRelease has the host run the released postern.
func onRelease(t *testing.T, h *lab.Host) *lab.Host {
	t.Helper()
	needRelease(t)
	h.Build = released
	return h
}

// restartAs replaces a running postern with another build, as an operator does.
func restartAs(t *testing.T, p *lab.Process, build *lab.Need) {
	t.Helper()
	if code := p.Stop(t); code != 0 {
		t.Fatalf("postern on %s stopped with status %d", p.Host.Name, code)
	}
	p.Host.Build, p.Args[0] = build, build.Path(t)
	p.Restart(t)
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func with(args []string, more ...string) []string { return slices.Concat(args, more) }

func testdata(name string) string {
	return filepath.Join(lab.Checkout(), "integration", "release", "testdata", name)
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(content)
}

func writeTestdata(t *testing.T, name, content string) {
	t.Helper()
	must(t, os.WriteFile(testdata(name), []byte(content), 0o644))
}

// reachPod waits until the API server reaches a stand-in pod, which only the tunnel can.
func reachPod(t *testing.T, s *lab.Server, name string) {
	t.Helper()
	s.WaitKubectl(t, name, "get", "--raw", fmt.Sprintf("/api/v1/namespaces/default/pods/%s:%d/proxy/", name, lab.PodPort))
}
