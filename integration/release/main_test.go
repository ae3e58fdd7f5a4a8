//go:build linux

// Package release runs today's postern on what the last release wrote, and beside that release.
package release

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

var (
	record = flag.Bool("record", false, "have the release write the files in testdata anew")

	// bare is a server with nothing but etcd and the API server.
	bare = []string{"--egress-selector-mode=pod", "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--debug=false"}
)

func TestMain(m *testing.M) { lab.Main(m, lab.Release, lab.NodeTools) }

// onRelease has the host run the released postern.
func onRelease(h *lab.Host) *lab.Host {
	h.Build = lab.Release
	return h
}

// restartAs replaces a running postern with another build, as an operator does.
func restartAs(t *testing.T, p *lab.Process, build *lab.Need) {
	t.Helper()
	path := build.Path(t)
	if code := p.Stop(t); code != 0 {
		t.Fatalf("postern on %s stopped with status %d", p.Host.Name, code)
	}
	p.Host.Build, p.Args[0] = build, path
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
