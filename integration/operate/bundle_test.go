//go:build linux

package operate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func stored(t *testing.T, h *lab.Host, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(h.DataDir, name))
	must(t, err)
	return string(text)
}

// checkBundle plants secrets in a log, and looks for them and for what is wanted in all of a bundle's names and text.
func checkBundle(t *testing.T, h *lab.Host, secrets []string, wanted ...string) {
	t.Helper()
	h.WriteFile(t, filepath.Join(h.DataDir, "logs/kubelet.log"), "before\n"+strings.Join(secrets, "\nand ")+"\nafter the secrets\n")
	path := filepath.Join(h.Dir, "bundle.tar.gz")
	_ = os.Remove(path)
	h.Postern(t, "support-bundle", path).OK(t)
	h.Postern(t, "support-bundle", path).Fails(t, "file exists")
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the archive is %v, %v", info, err)
	}
	all := h.Run(t, "tar", "-xzvOf", path).Output()
	for _, secret := range secrets {
		for line := range strings.Lines(secret) {
			if line = strings.TrimSpace(line); !strings.HasPrefix(line, "-----") && strings.Contains(all, line) {
				t.Errorf("the bundle holds %q", line)
			}
		}
	}
	for _, text := range append(wanted, "after the secrets") {
		if !strings.Contains(all, text) {
			t.Errorf("the bundle lacks %q", text)
		}
	}
}

func password(token string) string { return strings.TrimSpace(token[strings.LastIndex(token, ":")+1:]) }

func checkBundlesWhileRunning(t *testing.T, server *lab.Server, edge *lab.Host) {
	hq := server.Host
	dropIn := hq.WriteFile(t, "/etc/postern/config.yaml.d/s3.yaml", "etcd-s3-secret-key: planted in a drop-in\n")
	defer func() { must(t, os.Remove(hq.Path(dropIn))) }()
	checkBundle(t, hq, []string{lab.Token, password(server.AgentToken(t)), stored(t, hq, "server/tls/server-ca.key"), "planted in a drop-in"},
		"/status.txt", "/routes.txt", "default/web", "plugins-dir", "etcd-s3-secret-key", "Postern server is ready", "logs/kube-apiserver.log")

	// Only the agent's command line has its token.
	edge.WriteFile(t, "/etc/postern/registries.yaml", "configs: {r.test: {auth: {username: u, password: planted-for-a-registry}}}\n")
	checkBundle(t, edge, []string{password(server.AgentToken(t)), stored(t, edge, "agent/node-password"), stored(t, edge, "agent/agent.key"), "planted-for-a-registry"},
		"/status.txt", "disable-kubelet", "Postern agent is ready")
}

func checkBundleWhileDown(t *testing.T, edge *lab.Host) {
	broken := edge.WriteFile(t, "/etc/postern/config.yaml", "token: planted-in-a-broken-file\nnode-label: [\n")
	defer func() { must(t, os.Remove(edge.Path(broken))) }()
	checkBundle(t, edge, []string{"planted-in-a-broken-file"}, "/problems.txt", "config.yaml:", "no server is running", "disable-kubelet", "Postern agent is ready")
}
