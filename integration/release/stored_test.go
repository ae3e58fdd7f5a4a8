//go:build linux

package release

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const storedPodIP = "10.42.11.2"

// storedHosts makes the hosts in a fixed order, since the recorded files hold their addresses.
func storedHosts(t *testing.T) (l *lab.Lab, hq, edge *lab.Host) {
	l = lab.New(t)
	hq, edge = l.Host(t, "hq"), l.Host(t, "edge")
	edge.CutOff(t)
	return l, hq, edge
}

// unpack puts the data directory that the release wrote on a host, at dir.
func unpack(t *testing.T, h *lab.Host, name, dir string) string {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o700))
	h.Run(t, "tar", "-xzf", testdata("data-"+name+".tar.gz"), "-C", dir).OK(t)
	return dir
}

// startStoredAgent starts the release's node again, and its pod.
func startStoredAgent(t *testing.T, edge *lab.Host, server *lab.Server) *lab.Agent {
	unpack(t, edge, "edge", edge.DataDir)
	edge.AddAddress(t, storedPodIP)
	edge.Serve(t, fmt.Sprint(storedPodIP, ":", lab.PodPort), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "web")
	}))
	return edge.StartAgent(t, server, "--disable-kubelet")
}

// checkStoredCluster looks for all that the recording put in the cluster. original is the recorded data directory.
func checkStoredCluster(t *testing.T, server *lab.Server, original string) {
	t.Helper()
	server.WaitKubectl(t, "the release c2VjcmV0", "get", "configmap/kept", "secret/kept", "-o", "jsonpath={.items[*].data.by}")
	reachPod(t, server, "web")
	for _, file := range []string{"server/token", "server/agent-token", "server/tls/server-ca.crt", "server/tls/client-ca.key"} {
		if readFile(t, server.Host.DataDir, file) != readFile(t, original, file) {
			t.Errorf("%s has changed", file)
		}
	}
	server.Host.Cluster(filepath.Join(original, "kubeconfig.yaml")).WaitKubectl(t, "edge", "get", "nodes")
	review := fmt.Sprintf(`{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": %q}}`, strings.TrimSpace(readFile(t, testdata("service-account-token"))))
	if got := server.Host.RunInput(t, review, server.KubectlArgs(t, "create", "--validate=false", "-f-", "-o", "jsonpath={.status}")...).OK(t); !strings.Contains(got, `"authenticated":true`) {
		t.Errorf("the service account's token is refused: %s", got)
	}
}

func TestReleasedDataDirectoriesOpenAndCanGoBack(t *testing.T) {
	t.Parallel()
	l, hq, edge := storedHosts(t)
	original := unpack(t, hq, "hq", filepath.Join(hq.Dir, "original"))
	unpack(t, hq, "hq", hq.DataDir)
	server := hq.StartServer(t, bare...)
	agent := startStoredAgent(t, edge, server)
	checkStoredCluster(t, server, original)

	t.Run("the node keeps its name, and the join token works", func(t *testing.T) {
		shop := l.Host(t, "shop")
		shop.StartAgent(t, server, "--disable-kubelet", "--node-name=edge").WaitLog(t, "node name edge belongs to another")
		other := l.Host(t, "other")
		other.StartAgent(t, server, "--disable-kubelet", "--token-file="+testdata("join-token")).WaitReady(t)
	})
	t.Run("the snapshot is listed and sound", func(t *testing.T) {
		name := filepath.Base(storedSnapshot(t, original))
		if listed := hq.Postern(t, "etcd-snapshot", "ls").OK(t); !strings.Contains(listed, name) {
			t.Errorf("%s is not in\n%s", name, listed)
		}
		hq.Postern(t, "etcd-snapshot", "verify", name, "--token="+lab.Token).OK(t)
	})
	t.Run("the release opens them again", func(t *testing.T) {
		restartAs(t, agent.Process, lab.Release)
		restartAs(t, server.Process, lab.Release)
		checkStoredCluster(t, server, original)
	})
}

func storedSnapshot(t *testing.T, dataDir string) string {
	t.Helper()
	found, err := filepath.Glob(filepath.Join(dataDir, "server/db/snapshots/released-*.zip"))
	if err != nil || len(found) != 1 {
		t.Fatalf("the snapshots are %q: %v", found, err)
	}
	return found[0]
}

func TestReleasedSnapshotIsRestoredOnABareHost(t *testing.T) {
	t.Parallel()
	_, hq, edge := storedHosts(t)
	original := unpack(t, hq, "hq", filepath.Join(hq.Dir, "original"))
	if restore := hq.StartServer(t, with(bare, "--cluster-reset", "--cluster-reset-restore-path="+storedSnapshot(t, original))...); restore.Wait(t) != 0 {
		t.Fatalf("the restore failed:\n%s", restore.Log())
	}
	server := hq.StartServer(t, bare...)
	startStoredAgent(t, edge, server)
	checkStoredCluster(t, server, original)
}
