//go:build linux

package trust

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

var curlProgram = lab.Conda("curl", "curl")

func TestCurlGetsPingAndTheCAAndOtherwiseWhatItsCredentialsAllow(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server := startServer(t, l)
	server.WaitReady(t)
	client, tlsDir := l.Host(t, "client"), filepath.Join(server.Host.DataDir, "server/tls")
	curl := func(path string, args ...string) string {
		t.Helper()
		line := []string{curlProgram.Path(t), "-sS", "--noproxy", "*", "--cacert", filepath.Join(tlsDir, "server-ca.crt"), "-w", " %{http_code}", server.URL() + path}
		return client.Run(t, append(line, args...)...).OK(t)
	}
	with := func(name string) []string {
		return []string{"--cert", filepath.Join(tlsDir, name+".crt"), "--key", filepath.Join(tlsDir, name+".key")}
	}
	for path, want := range map[string]string{"/ping": "pong 200", "/cacerts": string(read(t, tlsDir, "server-ca.crt")) + " 200"} {
		if got := curl(path); got != want {
			t.Errorf("%s: %q", path, got)
		}
	}
	forged := []string{"-H", "X-Remote-User: admin", "-H", "X-Remote-Group: system:masters"}
	for _, args := range [][]string{nil, forged, with("etcd/client"), append(with("etcd/client"), forged...)} {
		for _, path := range []string{"/api", "/readyz", "/ping/x"} {
			if got := curl(path, args...); !strings.HasSuffix(got, " 401") {
				t.Errorf("%s with %v: %s", path, args, got)
			}
		}
	}

	const reviews = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
	const review = `{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}`
	identity := func(answer string) string {
		var parsed struct{ Status json.RawMessage }
		if err := json.NewDecoder(strings.NewReader(answer)).Decode(&parsed); err != nil {
			t.Fatalf("%v in %s", err, answer)
		}
		return strings.Join(strings.Fields(string(parsed.Status)), "")
	}
	passed := identity(server.Host.RunInput(t, review, server.KubectlArgs(t, "create", "--raw", reviews, "-f", "-")...).OK(t))
	ended := identity(curl(reviews, append(with("client-admin"), "-H", "Content-Type: application/json", "-H", "X-Remote-Group: more", "-d", review)...))
	if contains(t, passed, "system:admin", "X509SHA256="); ended != passed {
		t.Errorf("curl is %s, but kubectl with the same certificate is %s", ended, passed)
	}
	contains(t, curl("/api/v1/namespaces?watch=true&timeoutSeconds=1", with("client-admin")...), `"ADDED"`, " 200")
}

func TestAnAgentBesideServersThatShareAnExternalAddressReachesBoth(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	// The router's address, which turns no traffic back.
	const external = "--node-external-ip=203.0.113.7"
	first := startServer(t, l, external)
	second := l.Host(t, "second").JoinServer(t, first, external, "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--egress-selector-mode=pod")
	second.WaitReady(t)
	edge := l.Host(t, "edge")
	edge.CutOff(t)
	startAgent(t, first, edge, "--token", lab.Token)
	first.StandInNode(t, edge)
	first.StandInPod(t, edge, "web")
	for _, server := range []*lab.Server{first, second} {
		server.WaitKubectl(t, "web", "get", "--raw", podPath("web"))
	}
}
