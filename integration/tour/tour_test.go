//go:build linux

package main

import (
	"bufio"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// The tour makes its own sandbox, so this test stays outside one, where the user's shell is.
func TestTourHandsOverAClusterAndLeavesNothing(t *testing.T) {
	program := filepath.Join(t.TempDir(), "tour")
	if out, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", program, ".").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	t.Run("as root", func(t *testing.T) {
		if os.Geteuid() != 0 {
			lab.Skip(t, "this needs root")
		}
		t.Parallel()
		takeTour(t, program, &syscall.SysProcAttr{}, "Hello from pod web", "$ kubectl logs web\nserving on port", "$ kubectl exec",
			"via Session to shop-1", "http://till\nHello from pod till", "shop-2: relayed by server", "shop-2: direct to")
	})
	t.Run("without root", func(t *testing.T) {
		t.Parallel()
		user := &syscall.SysProcAttr{}
		if os.Geteuid() == 0 {
			// A user with no privileges, who can still read this checkout.
			asUser := []syscall.SysProcIDMap{{ContainerID: 1000, HostID: 0, Size: 1}}
			user = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER, UidMappings: asUser, GidMappings: asUser}
		}
		takeTour(t, program, user, "web\n", "real pods need root", "via Session to edge")
	})
}

func takeTour(t *testing.T, program string, user *syscall.SysProcAttr, page string, said ...string) {
	tour := exec.CommandContext(t.Context(), program)
	tour.SysProcAttr, tour.Stderr = user, t.Output()
	tour.Cancel = func() error { return tour.Process.Signal(os.Interrupt) }
	stdout, err := tour.StdoutPipe()
	if err := errors.Join(err, tour.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = tour.Wait() }) // for a test that fails before its own Wait

	var transcript strings.Builder
	var kubeconfig string
	for lines, found := bufio.NewScanner(stdout), false; !found; {
		if !lines.Scan() {
			t.Fatalf("the tour ended early:\n%s", &transcript)
		}
		transcript.WriteString(lines.Text() + "\n")
		kubeconfig, found = strings.CutPrefix(lines.Text(), "export KUBECONFIG=")
	}
	for _, want := range append(said, "/proxy/\n"+page) {
		if !strings.Contains(transcript.String(), want) {
			t.Errorf("no %q in:\n%s", want, &transcript)
		}
	}

	out, err := exec.Command(lab.KubeProgram(t, "kubectl"), "--kubeconfig="+kubeconfig, "--cache-dir="+t.TempDir(),
		"get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/").CombinedOutput()
	if err != nil || !strings.Contains(string(out), page) {
		t.Errorf("kubectl outside the lab: %v: %s", err, out)
	}

	if err := errors.Join(tour.Process.Signal(os.Interrupt), tour.Wait()); err != nil {
		t.Errorf("after Ctrl-C: %v", err)
	}
	if _, err := os.Stat(filepath.Dir(kubeconfig)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the tour left %s (%v)", filepath.Dir(kubeconfig), err)
	}
}
