//go:build linux

package nodes_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	podCredentials = "/var/run/secrets/kubernetes.io/serviceaccount/"
	tokenSecret    = `{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token,
  metadata: {name: ci, annotations: {kubernetes.io/service-account.name: default}}}
`
)

// openStream keeps one connection to a pod that echoes, through the tunnel. Each call of the result uses it.
func openStream(t *testing.T, route traffic.Route) (use func()) {
	t.Helper()
	var conn net.Conn
	lab.Eventually(t, "a stream to "+route.Target, func() (err error) {
		if conn, err = route.Ask(); err == nil {
			err = traffic.Answer(conn)
		}
		return err
	})
	t.Cleanup(func() { _ = conn.Close() })
	use = func() {
		t.Helper()
		_ = conn.SetDeadline(time.Now().Add(lab.WaitLimit))
		if err := traffic.Ping(conn, []byte("still there")); err != nil {
			t.Errorf("the stream broke: %v", err)
		}
	}
	use()
	return use
}

func (c *cluster) waitLagging(t *testing.T, want string) {
	t.Helper()
	lab.Eventually(t, "the nodes that lack the new CAs", func() error {
		var status certificates.CAStatus
		if err := json.Unmarshal([]byte(c.Host.Postern(t, "certificate", "rotate-ca", "--status", "-o=json").OK(t)), &status); err != nil {
			return err
		}
		var names []string
		for _, node := range status.Lagging {
			names = append(names, node.Name)
		}
		if got := strings.Join(names, " "); got != want {
			return fmt.Errorf("got %v, want %q", status.Lagging, want)
		}
		return nil
	})
}

func TestPodsAndStreamsLastThroughNewCAs(t *testing.T) {
	lab.NeedRoot(t)
	t.Parallel()
	l := lab.New(t)
	c := newCluster(t, l, l.Host(t, "server").StartServer(t, "--disable-agent", "--disable=coredns", "--disable-scheduler",
		"--egress-selector-mode=pod", "--kube-controller-manager-arg=leader-elect=false"))
	newToken := func() string { return strings.TrimSpace(c.Host.Postern(t, "token", "create").OK(t)) }
	shop, away, old, thief := nodeHost(t, l, "shop"), nodeHost(t, l, "away"), l.Host(t, "old"), l.Host(t, "thief")
	// No node may need a token later.
	joinToken, spareToken := newToken(), newToken()
	shop.StartAgent(t, c.Server, "--token="+joinToken)
	away.StartAgent(t, c.Server, "--token="+joinToken, "--node-autonomy", "--disable-kube-proxy")
	old.Build = lab.Release
	released := old.StartAgent(t, c.Server, "--token="+joinToken, "--disable-kubelet")
	released.WaitReady(t)
	c.Apply(t, podManifest("till", podSpec("nodeName: shop,", `command: [nc, -ll, -p, "7", -e, cat],`))+podOn("away", "scale"))
	till, scale := c.waitPod(t, "till"), c.waitPod(t, "scale")
	c.Apply(t, tokenSecret) // only now is its account sure to exist
	id, _, _ := strings.Cut(joinToken[strings.LastIndex(joinToken, ":")+1:], ".")
	c.Host.Postern(t, "token", "delete", id).OK(t)
	useStream := openStream(t, traffic.Route{Socket: c.EgressSocket(), Target: net.JoinHostPort(till.Status.PodIP, "7")})

	tlsDir, leaked := filepath.Join(c.Host.DataDir, "server", "tls"), filepath.Join(thief.DataDir, "agent")
	before, err := pki.ReadBundle(tlsDir)
	if err != nil {
		t.Fatal(err)
	}
	thief.Run(t, "sh", "-c", `mkdir -p "$2" && cd "$0" && cp *.crt *.key cluster.json "$2" && cp "$1"/client-admin.* "$2"`, filepath.Join(away.DataDir, "agent"), tlsDir, leaked).OK(t)
	longLived := func() string {
		return c.WaitKubectl(t, ".", "get", "secret", "ci", "-o=go-template={{.data.token | base64decode}}")
	}
	expect := func(want int, credentials map[string]stolenCredential) {
		t.Helper()
		for name, credential := range credentials {
			response, err := credential.request(t, thief, c.URL(), leaked)
			if err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			if _ = response.Body.Close(); response.StatusCode != want {
				t.Errorf("%s gets %s, want %d", name, response.Status, want)
			}
		}
	}
	credentials := map[string]stolenCredential{
		"the admin's certificate": {file: "client-admin", path: "/api"},
		"an agent's certificate":  {file: "agent", path: join.ServersPath},
		"a kubelet's certificate": {file: "kubelet-client", path: "/api"},
		"a pod's token":           {bearer: c.waitExec(t, "till", ".", "cat "+podCredentials+"token"), path: "/api"},
		"a Secret's token":        {bearer: longLived(), path: "/api"},
	}
	expect(http.StatusOK, credentials)
	oldKubeconfig := c.RESTConfig(t)

	heal := away.Partition(t, c.Host)
	c.Host.Postern(t, "certificate", "rotate-ca", "--timeout=1s").Fails(t, "away (", "old (its postern is too old", "--force")
	if status := c.Host.Postern(t, "status").Output(); !strings.Contains(status, "finish with: postern certificate rotate-ca") {
		t.Errorf("status says:\n%s", status)
	}
	expect(http.StatusOK, credentials)
	rotation := c.Host.Start(t, lab.Postern.Path(t), "certificate", "rotate-ca", "--force", "--grace=0s", "--data-dir="+c.Host.DataDir)
	for _, line := range []string{"Step 2 of 3", "Secret default/ci gets a new token", "Step 3 of 3", "The CAs are rotated"} {
		rotation.WaitLog(t, line)
		useStream()
	}
	c = newCluster(t, l, c.Server)
	c.waitLagging(t, "away old")

	expect(http.StatusUnauthorized, credentials)
	expect(http.StatusOK, map[string]stolenCredential{
		"the pod's new token":    {bearer: c.waitExec(t, "till", ".", "cat "+podCredentials+"token"), path: "/api"},
		"the Secret's new token": {bearer: longLived(), path: "/api"},
	})
	c.checkNothingTrusts(t, before)
	// Whoever has the old CA's key can make this certificate, but lacks the node's password.
	thief.StartAgent(t, c.Server, "--disable-kubelet", "--node-name=away", "--token="+joinToken)
	c.WaitLog(t, "agent/node-password is not the one that it joined with")
	// A program in a pod may have read ca.crt only once.
	fresh := c.RESTConfig(t)
	fresh.CAData = oldKubeconfig.CAData
	if _, err := kubernetes.NewForConfigOrDie(fresh).Discovery().ServerVersion(); err != nil {
		t.Errorf("a client that knows only the old CA: %v", err)
	}
	c.waitExec(t, "till", "gitVersion", "/workload -ask-api /version")

	since := c.Log().FromNow()
	heal()
	released.Stop(t)
	old.Build = lab.Postern
	upgraded := old.StartAgent(t, c.Server, "--token="+joinToken, "--disable-kubelet")
	c.waitLagging(t, "")
	upgraded.Restart(t)
	upgraded.WaitReady(t)
	expect(http.StatusOK, map[string]stolenCredential{"the token of a pod that was away": {bearer: c.waitExec(t, "scale", ".", "cat "+podCredentials+"token"), path: "/api"}})
	if lines := since.Lines("Node joined by token"); len(lines) > 0 {
		t.Errorf("a node needed a token: %v", lines)
	}
	l.Host(t, "late").StartAgent(t, c.Server, "--token="+spareToken, "--disable-kubelet").WaitReady(t)
	useStream()
	for app, was := range map[string]string{"till": till.Status.ContainerStatuses[0].ContainerID, "scale": scale.Status.ContainerStatuses[0].ContainerID} {
		if now := c.waitPod(t, app).Status.ContainerStatuses[0]; now.ContainerID != was {
			t.Errorf("pod %s was restarted: %+v", app, now)
		}
	}
}

// checkNothingTrusts looks for the former keys in the server's files and in what Kubernetes publishes.
func (c *cluster) checkNothingTrusts(t *testing.T, former pki.Bundle) {
	t.Helper()
	for name, content := range former {
		if now, err := os.ReadFile(filepath.Join(c.Host.DataDir, "server", "tls", name)); err != nil || bytes.Contains(now, content) {
			t.Errorf("%s still holds what it did (%v)", name, err)
		}
	}
	for _, name := range []string{"extension-apiserver-authentication", "kube-root-ca.crt"} {
		lab.Eventually(t, "ConfigMap "+name, func() error {
			published, err := c.api.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(t.Context(), name, metav1.GetOptions{})
			for file, content := range former {
				if err == nil && strings.Contains(fmt.Sprint(published.Data), string(content)) {
					err = fmt.Errorf("it holds the former %s", file)
				}
			}
			return err
		})
	}
}
