//go:build linux

package lab

import (
	"fmt"
	"os/exec"
	"path/filepath"
)

const releaseCommit = "3ed5c52"

// buildRelease compiles the release, and beside it a test policy against the release's SDK.
const buildRelease = `set -e
git archive --output="$1/source.tar" --prefix=source/ ` + releaseCommit + `
tar -C "$1" -xf "$1/source.tar"
cp -r integration/release/testdata/policy "$1/source/plugins/abi"
cd "$1/source"
CGO_ENABLED=0 go build -ldflags='-s -w' -o ../postern ./cmd/postern
GOOS=wasip1 GOARCH=wasm go build -ldflags='-s -w' -buildmode=c-shared -o ../policy.wasm ./plugins/abi
rm -r "$1/source" "$1/source.tar"`

// Release is the last released postern, for [Host.Build]. It is built from git history, which a checkout may lack.
var Release = &Need{name: "the released postern", optional: true, prepare: func(string) (string, error) {
	dir, err := Cached("release-"+releaseCommit, func(dir string) error {
		build := exec.Command("sh", "-c", buildRelease, "sh", dir)
		build.Dir = Checkout()
		if out, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("building commit %s (a shallow clone needs git fetch --unshallow): %w: %s", releaseCommit, err, out)
		}
		return nil
	})
	return filepath.Join(dir, "postern"), err
}}

// ReleaseSource writes the source of the last release into dir, from git history.
func ReleaseSource(dir string) error {
	unpack := exec.Command("sh", "-ec", `git archive --output="$1/source.tar" `+releaseCommit+`; tar -C "$1" -xf "$1/source.tar"`, "sh", dir)
	unpack.Dir = Checkout()
	return runTool(unpack)
}
