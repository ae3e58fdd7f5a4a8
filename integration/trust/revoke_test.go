//go:build linux

package trust

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/integration/lab"
)

func TestTokensAndRevocationsHoldOnEveryServer(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	small := []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--egress-selector-mode=pod"}
	first := startServer(t, l)
	// The API server of this one takes its connections itself.
	second := l.Host(t, "second").JoinServer(t, first, append(small, "--supervisor-port=9345")...)
	second.WaitReady(t)
	secondURL := "https://" + second.Host.Address(9345)
	edge := l.Host(t, "edge")

	t.Run("the uses of a token are counted across servers", func(t *testing.T) {
		given, err := token.Parse(first.Host.Postern(t, "token", "create", "--uses=3").OK(t))
		if err != nil {
			t.Fatal(err)
		}
		var joined atomic.Int32
		var all sync.WaitGroup
		for i := range 12 {
			all.Go(func() {
				config := join.TLSConfig(read(t, first.Host.DataDir, "server/tls/server-ca.crt"), nil)
				config.NextProtos = []string{supervisorProtocol, "http/1.1"}
				body := fmt.Sprintf(`{"node":{"name":"n%d","tunnelOnly":true},"password":"0123456789abcdef"}`, i)
				request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, []string{first.URL(), secondURL}[i%2]+join.JoinPath, strings.NewReader(body))
				request.SetBasicAuth(token.AgentUser, given.Password)
				response, err := (&http.Transport{DialContext: edge.DialContext, TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
				if err != nil {
					t.Error(err)
					return
				}
				defer response.Body.Close()
				if text, _ := io.ReadAll(response.Body); response.StatusCode == http.StatusOK {
					joined.Add(1)
				} else {
					contains(t, string(text), "used up")
				}
			})
		}
		if all.Wait(); joined.Load() != 3 {
			t.Errorf("%d machines joined", joined.Load())
		}
		contains(t, second.Host.Postern(t, "token", "ls").OK(t), "used-up", "3/3")
		named := strings.TrimSpace(second.Host.Postern(t, "token", "create", "--node-name=shop").OK(t))
		edge.Run(t, agentArgs(t, first, edge, "--token", named)...).Fails(t, "joins only the node shop")
	})

	t.Run("a re-imaged machine gets back a name that never had a Node", func(t *testing.T) {
		agent := startAgent(t, first, edge, "--token", first.AgentToken(t))
		contains(t, first.Host.Postern(t, "node", "ls").OK(t), "edge", "connected, no Node", "agent token")
		agent.Stop(t)
		stolen := keyPair(t, filepath.Join(edge.DataDir, "agent"), "kubelet-client")
		// As the first release issued it: it names no node.
		authorities, err := pki.Open(filepath.Join(first.Host.DataDir, "server/tls"))
		if err != nil {
			t.Fatal(err)
		}
		unnamed, err := pki.NewKeeper(t.TempDir(), 0, nil).Ensure("old", authorities.Client, pki.Spec{CommonName: "system:kube-proxy", Client: true})
		if err != nil {
			t.Fatal(err)
		}
		watch := func(server *lab.Server, cert *tls.Certificate) *http.Response {
			client := &http.Client{Timeout: lab.WaitLimit, Transport: &http.Transport{
				DialContext: edge.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{*cert}},
			}}
			response, err := client.Get(server.URL() + "/api/v1/services?watch=1")
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = response.Body.Close() })
			return response
		}
		open := []*http.Response{watch(first, stolen), watch(second, stolen), watch(first, unnamed.Certificate())}
		if err := os.RemoveAll(edge.DataDir); err != nil {
			t.Fatal(err)
		}
		edge.Run(t, agent.Args...).Fails(t, "free this one with: postern node revoke edge")

		contains(t, first.Host.Postern(t, "node", "revoke", "edge").OK(t), "(agent token) is still valid")
		for i, response := range open {
			if _, err := io.Copy(io.Discard, response.Body); response.StatusCode != http.StatusOK || os.IsTimeout(err) {
				t.Errorf("watch %d began with %s and ended with %v", i, response.Status, err)
			}
		}
		contains(t, second.Host.Postern(t, "node", "ls").OK(t), "revoked")
		agent.Restart(t)
		agent.WaitReady(t)
		for _, server := range []*lab.Server{first, second} {
			for cert, want := range map[*tls.Certificate]int{
				stolen: http.StatusForbidden, unnamed.Certificate(): http.StatusForbidden,
				keyPair(t, filepath.Join(edge.DataDir, "agent"), "kubelet-client"): http.StatusOK,
				keyPair(t, filepath.Join(edge.DataDir, "agent"), "kube-proxy"):     http.StatusOK,
			} {
				if got := watch(server, cert); got.StatusCode != want {
					t.Errorf("%s at %s gets %s", cert.Leaf.Subject, server.Host.Name, got.Status)
				}
			}
		}
	})

	t.Run("nothing begins while a server is down", func(t *testing.T) {
		second.Stop(t)
		first.Host.Postern(t, "node", "revoke", "edge").Fails(t, "nothing was changed", "server second is down")
	})
}
