//go:build linux

package nodes_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/integration/lab"
)

// A stolenCredential is one thing from a node's disk, and a request that it allows.
type stolenCredential struct {
	file, bearer, path string
}

func (s stolenCredential) request(t *testing.T, from *lab.Host, url, disk string) (*http.Response, error) {
	t.Helper()
	config := &tls.Config{InsecureSkipVerify: true}
	if s.file != "" {
		pair, err := tls.LoadX509KeyPair(filepath.Join(disk, s.file+".crt"), filepath.Join(disk, s.file+".key"))
		if err != nil {
			t.Fatal(err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if strings.HasPrefix(s.path, "/v1-postern/") {
		config.NextProtos = []string{"postern", "http/1.1"}
	}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url+s.path, nil)
	if err != nil {
		t.Fatal(err)
	}
	if s.bearer != "" {
		request.Header.Set("Authorization", "Bearer "+s.bearer)
	}
	return (&http.Transport{DialContext: from.DialContext, TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
}

func TestNothingOnARevokedNodesDiskWorks(t *testing.T) {
	lab.NeedRoot(t)
	t.Parallel()
	l := lab.New(t)
	c := newCluster(t, l, l.Host(t, "server").StartServer(t, "--disable-agent", "--disable=coredns"))
	newToken := func() string {
		c.WaitReady(t)
		return strings.TrimSpace(c.Host.Postern(t, "token", "create", "--uses=1", "--node-name=shop").OK(t))
	}
	shop, thief, joinToken := nodeHost(t, l, "shop"), l.Host(t, "thief"), newToken()
	shop.StartAgent(t, c.Server, "--token="+joinToken)
	c.Apply(t, `{apiVersion: v1, kind: Secret, metadata: {name: till}, stringData: {pin: "1234"}}
`+podManifest("till", podSpec("nodeName: shop, volumes: [{name: s, secret: {secretName: till}}],", "volumeMounts: [{name: s, mountPath: /s}],")))
	c.waitPod(t, "till")
	podToken := c.waitExec(t, "till", ".", "cat /var/run/secrets/kubernetes.io/serviceaccount/token")

	disk := filepath.Join(thief.DataDir, "agent")
	thief.Run(t, "sh", "-c", `mkdir -p "$1" && cd "$0" && cp *.crt *.key cluster.json node-password "$1"`, filepath.Join(shop.DataDir, "agent"), disk).OK(t)
	shop.PowerOff()
	credentials := map[string]stolenCredential{
		"the agent's certificate":   {file: "agent", path: join.ServersPath},
		"the kubelet's certificate": {file: "kubelet-client", path: "/api/v1/services"},
		"kube-proxy's certificate":  {file: "kube-proxy", path: "/api/v1/services"},
		"the pod's token":           {bearer: podToken, path: "/api"},
	}
	expect := func(when string, works bool) {
		t.Helper()
		for name, credential := range credentials {
			response, err := credential.request(t, thief, c.URL(), disk)
			if err != nil {
				t.Fatalf("%s, %s: %v", when, name, err)
			}
			_ = response.Body.Close()
			refused := response.StatusCode == http.StatusUnauthorized || response.StatusCode == http.StatusForbidden
			if works && response.StatusCode != http.StatusOK || !works && !refused {
				t.Errorf("%s, %s gets %s", when, name, response.Status)
			}
		}
	}
	expect("before", true)
	watch, err := stolenCredential{file: "kubelet-client", path: "/api/v1/namespaces/default/secrets?watch=1&fieldSelector=metadata.name=till"}.request(t, thief, c.URL(), disk)
	if err != nil || watch.StatusCode != http.StatusOK {
		t.Fatalf("the watch: %v, %v", watch, err)
	}
	defer watch.Body.Close()
	watchEnded := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, watch.Body)
		close(watchEnded)
	}()
	tunnel := thief.StartAgent(t, c.Server, "--disable-kubelet", "--node-name=shop", "--token="+joinToken)
	tunnel.WaitReady(t)

	began := time.Now()
	said := c.Host.Postern(t, "node", "revoke", "shop").OK(t)
	t.Logf("The revocation took %s; the aim is 10s", time.Since(began).Round(time.Millisecond))
	for _, want := range []string{"default/till", "no longer valid"} {
		if !strings.Contains(said, want) {
			t.Errorf("no %q in: %s", want, said)
		}
	}
	expect("after the revocation", false)
	lab.Eventually(t, "the end of the watch", func() error {
		select {
		case <-watchEnded:
			return nil
		default:
			return errors.New("it is open")
		}
	})
	tunnel.WaitLog(t, "this machine was revoked as node shop")
	tunnel.Stop(t)
	if err := os.Remove(filepath.Join(disk, "node-password")); err != nil {
		t.Fatal(err)
	}
	thief.Run(t, tunnel.Args...).Fails(t, "the token is used up")
	if again := c.Host.Postern(t, "node", "revoke", "shop").OK(t); again != said {
		t.Errorf("a second run says:\n%s", again)
	}

	c.Restart(t)
	c.WaitReady(t)
	expect("after a restart", false)
	nodeHost(t, l, "spare").StartAgent(t, c.Server, "--node-name=shop", "--token="+newToken())
	c.Apply(t, podOn("shop", "next")+serviceManifest("next", "ports: [{port: 8080}]"))
	c.waitPod(t, "next")
	// This takes the new machine's kubelet and kube-proxy.
	c.waitExec(t, "next", "next", "timeout 5 wget -qO- http://"+c.Kubectl(t, "get", "service", "next", "-o=jsonpath={.spec.clusterIP}").OK(t)+":8080")
	fresh := stolenCredential{bearer: c.waitExec(t, "next", ".", "cat /var/run/secrets/kubernetes.io/serviceaccount/token"), path: "/api"}
	if response, err := fresh.request(t, thief, c.URL(), disk); err != nil || response.StatusCode != http.StatusOK {
		t.Errorf("the new pod's token: %v, %v", response, err)
	}
	expect("with the name in use again", false)
}
