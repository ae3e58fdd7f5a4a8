//go:build linux

package operate

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

func run(t *testing.T, dir string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "MAKEFLAGS=", "GOPROXY=off", "KUBE_BIN_DIR="+filepath.Dir(lab.KubeProgram(t, "kubectl")))
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

// commitWorkingTree returns a new repository with the checkout's files as they are now, less those that git ignores.
func commitWorkingTree(t *testing.T) string {
	t.Helper()
	repository := t.TempDir()
	run(t, repository, "git", "init", "--quiet", "--bare")
	git := []string{"env", "GIT_CONFIG_GLOBAL=" + os.DevNull, "git", "--git-dir=" + repository, "--work-tree=.", "-c", "user.name=test", "-c", "user.email=test@example.com"}
	run(t, lab.Checkout(), slices.Concat(git, []string{"add", "--all"})...)
	run(t, lab.Checkout(), slices.Concat(git, []string{"commit", "--quiet", "--message=Test"})...)
	return repository
}

func TestInstalledTreeRunsTheMainJobWithoutItsCheckout(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	clone, installed, unpacked := filepath.Join(dir, "clone"), filepath.Join(dir, "my prefix"), t.TempDir()
	run(t, dir, "git", "clone", "--quiet", "file://"+commitWorkingTree(t), clone)
	run(t, clone, "make", "install", "dist", "PREFIX="+installed, "VERSION=v0.0.1", "ARCHES="+runtime.GOARCH, "GZIP_LEVEL=1")
	run(t, filepath.Join(clone, "dist"), "sha256sum", "--check", "SHA256SUMS")
	run(t, clone, "tar", "-xzf", "dist/postern-v0.0.1-linux-"+runtime.GOARCH+".tar.gz", "--strip-components=1", "-C", unpacked)
	must(t, os.RemoveAll(clone))

	t.Run("make install", func(t *testing.T) {
		t.Parallel()
		unit, err := os.ReadFile(filepath.Join(installed, "lib/systemd/system/postern-agent.service"))
		must(t, err)
		if want := "\nExecStart=\"" + installed + "/bin/postern\" agent\n"; !strings.Contains(string(unit), want) {
			t.Errorf("the unit lacks %q:\n%s", want, unit)
		}
		runMainJob(t, installed, "postern", "agent")
	})
	t.Run("archive", func(t *testing.T) {
		t.Parallel()
		if got := run(t, unpacked, "bin/postern", "version"); got != "v0.0.1\n" {
			t.Errorf("the version is %q", got)
		}
		if got := run(t, unpacked, "bin/postern-agent", "--version"); !strings.HasSuffix(got, " v0.0.1\n") {
			t.Errorf("postern-agent's version is %q", got)
		}
		runMainJob(t, unpacked, "postern-agent")
	})
}

// runMainJob follows docs/operations.md: the example configs, the default
// paths, and no program but those under prefix.
func runMainJob(t *testing.T, prefix string, agentCommand ...string) {
	l := lab.New(t)
	hq, edge := l.Host(t, "hq"), l.Host(t, "edge")
	edge.CutOff(t)
	startService(t, hq, prefix, "server", "postern", "server")
	token, err := os.ReadFile(hq.Path("/var/lib/postern/server/agent-token"))
	must(t, err)
	edge.WriteFile(t, "/etc/postern/token", string(token))
	edge.WriteFile(t, "/etc/hosts", hq.IP.String()+" postern.example.com\n")
	edge.Run(t, filepath.Join(prefix, "bin/postern-agent"), "--server=https://postern.example.com:6443", "--token-file=/etc/postern/token").Fails(t, "set disable-kubelet or kubeconfig")
	edge.WriteFile(t, "/etc/postern/config.yaml.d/lab.yaml", "disable-kubelet: true\n")
	agent := startService(t, edge, prefix, "agent", agentCommand...)

	const kubeconfig = "/etc/postern/postern.yaml"
	cluster := hq.Cluster(hq.Path(kubeconfig))
	cluster.StandInNode(t, edge)
	cluster.StandInPod(t, edge, "web")
	lab.Eventually(t, "the pod's page", func() error {
		return hq.Run(t, filepath.Join(prefix, "libexec/postern/kubectl"), "--kubeconfig", kubeconfig,
			"get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/").Err()
	})
	hq.Run(t, filepath.Join(prefix, "libexec/postern/kubectl"), "--kubeconfig", kubeconfig,
		"get", "--raw", "/api/v1/nodes/edge:2222/proxy/").Fails(t, "agent edge refused")
	postern := filepath.Join(prefix, "bin/postern")
	edge.Run(t, postern, "certificate", "rotate").OK(t)
	edge.Run(t, postern, "status").OK(t)
	if status := hq.Run(t, postern, "status").OK(t); !regexp.MustCompile(`edge +ok`).MatchString(status) {
		t.Errorf("the status lacks the agent:\n%s", status)
	}
	if code := agent.Stop(t); code != 0 {
		t.Errorf("SIGTERM ended the agent with status %d, which systemd takes for a failure", code)
	}
}

// startService does what systemd does for Type=notify: it returns at READY=1.
func startService(t *testing.T, h *lab.Host, prefix, role string, command ...string) *lab.Process {
	t.Helper()
	example, err := os.ReadFile(filepath.Join(prefix, "share/doc/postern/configs", role+".yaml"))
	must(t, err)
	h.WriteFile(t, "/etc/postern/config.yaml", string(example))
	socket := filepath.Join(h.Dir, "notify")
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: socket})
	must(t, err)
	t.Cleanup(func() { _ = systemd.Close() })
	h.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "NOTIFY_SOCKET=" + socket}
	service := h.Start(t, append([]string{filepath.Join(prefix, "bin", command[0])}, command[1:]...)...)
	service.WaitLog(t, "Postern "+role+" is ready")
	must(t, systemd.SetReadDeadline(time.Now().Add(lab.WaitLimit)))
	for message := make([]byte, 4096); ; {
		n, err := systemd.Read(message)
		must(t, err)
		if string(message[:n]) == "READY=1" {
			return service
		}
	}
}
