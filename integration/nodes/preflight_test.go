//go:build linux

package nodes_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestBadNodeSettingsAreRefusedBeforeAnythingStarts(t *testing.T) {
	t.Parallel()
	h := lab.New(t).NodeHost(t, "edge")
	agent := func(t *testing.T, args ...string) lab.Result {
		t.Helper()
		result := h.Postern(t, append([]string{"agent", "--server=https://192.0.2.1:6443", "--token=secret",
			"--kube-bin-dir=" + filepath.Dir(lab.KubeProgram(t, "kubelet"))}, args...)...)
		if _, err := os.Stat(h.Path("/run/postern")); err == nil || strings.Contains(result.Output(), "Started") {
			t.Errorf("something started: %s", result.Output())
		}
		return result
	}
	for flag, want := range map[string][]string{
		"--node-ip=192.0.2.300":                        {"node-ip", "192.0.2.300"},
		"--node-ip=192.0.2.77":                         {"not an address of this machine", "node-external-ip"},
		"--node-ip=127.0.0.1":                          {"loopback"},
		"--node-external-ip=224.0.0.1":                 {"node-external-ip", "224.0.0.1"},
		"--node-external-dns=under_score.example":      {"node-external-dns", "under_score"},
		"--node-label=two words=x":                     {"node-label"},
		"--node-label=node-role.kubernetes.io/edge=on": {"may not give itself", "kubectl label node edge"},
		"--node-taint=a=b:Never":                       {"node-taint", "NoSchedule"},
		"--node-taint=a=b:NoSchedule,a=c:NoSchedule":   {"twice"},
		"--resolv-conf=/nowhere":                       {"resolv-conf", "/nowhere"},
		"--cni-bin-dir=/tmp":                           {"cni-bin-dir", "bridge, host-local, portmap, loopback"},
		"--container-runtime-endpoint=containerd":      {"unix:///"},
		"--kubelet-arg=hostname-override=other":        {"set node-name"},
	} {
		t.Run(flag, func(t *testing.T) {
			result := agent(t, flag)
			result.Fails(t, want...)
			if lines := strings.Count(result.Stderr, "\n"); lines != 1 {
				t.Errorf("want one line, have %d:\n%s", lines, result.Stderr)
			}
		})
	}
	t.Run("all that is missing is listed at once", func(t *testing.T) {
		h.Listen(t, ":10250")
		// Both are in this host's own overlay of /usr.
		h.Run(t, "sh", "-c", "rm -f /usr/*bin/runc /usr/local/*bin/runc /usr/lib/cni/portmap /opt/cni/bin/portmap").OK(t)
		h.WriteFile(t, "/usr/lib/os-release", "ID=rocky\nID_LIKE=\"rhel centos fedora\"\n")
		agent(t).Fails(t, "10250 is in use", "missing runc, the CNI plugins", "dnf install -y runc containernetworking-plugins")
	})
}
