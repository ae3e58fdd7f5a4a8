//go:build linux

package attached_test

import (
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// A balancer is one address that leads to each of its servers in turn.
type balancer struct {
	mu       sync.Mutex
	backends []string
	turn     int
}

func (b *balancer) set(hosts ...*lab.Host) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.backends = nil
	for _, h := range hosts {
		b.backends = append(b.backends, h.Address(9345))
	}
}

func (b *balancer) next() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.turn++
	return b.backends[b.turn%len(b.backends)]
}

func TestServersBehindOneAddress(t *testing.T) {
	t.Parallel()
	s := newStock(t, "attached/egress-http-connect.yaml")
	hosts := []*lab.Host{s.host, s.lab.Host(t, "second"), s.lab.Host(t, "third")}
	start := func(t *testing.T, i int, args ...string) server {
		return startServer(t, hosts[i], append(args, "--kubeconfig="+s.forServer, "--token="+serverToken)...)
	}
	const relayLabel = "node-restriction.kubernetes.io/relay"
	first := start(t, 0, "--egress-socket="+sockets+"http-connect.sock", "--egress-relay", "--egress-relay-selector="+relayLabel).await(t)
	second := start(t, 1).await(t)
	firstSocket := s.host.Path(sockets + "http-connect.sock")

	var b balancer
	b.set(hosts[:2]...)
	go lab.Relay(s.lab.Hub.Listen(t, ":9345"), func() (net.Conn, error) { return s.lab.Hub.DialContext(t.Context(), "tcp", b.next()) })
	url := "https://" + s.lab.Hub.Address(9345)

	edge, web := s.node(t, "edge")
	other, otherWeb := s.node(t, "other")
	far, farWeb := s.node(t, "far")
	agents := []*lab.Agent{
		s.startAgent(t, edge, url, s.project(t, s.agentPod(t, edge, "agent"), "postern"), "--server-ca-file="+first.file("tls/tunnel-ca.crt")),
		s.startAgent(t, other, url, "--token-file="+second.file("agent-token")),
	}
	serves := func(t *testing.T, socket string) {
		t.Helper()
		awaitReach(t, socket, web)
		awaitReach(t, socket, otherWeb)
	}

	t.Run("each agent reaches every server", func(t *testing.T) {
		serves(t, firstSocket)
		serves(t, second.file("egress.sock"))
	})
	t.Run("a managed agent is told to set kubeconfig", func(t *testing.T) {
		far.Postern(t, "agent", "--disable-kubelet", "--server="+url, "--token="+serverToken).Fails(t, "attached", "set kubeconfig")
	})
	third := start(t, 2)
	t.Run("a server that is added", func(t *testing.T) {
		b.set(hosts...)
		serves(t, third.file("egress.sock"))
	})
	t.Run("a server that only its own address leads to", func(t *testing.T) {
		b.set(hosts[:2]...)
		third.Restart(t, "--advertise-address="+hosts[2].IP.String())
		serves(t, third.file("egress.sock"))
		agents[0].WaitLog(t, "Tunnel to server open", hosts[2].Address(9345))
	})
	t.Run("a server that dies is forgotten", func(t *testing.T) {
		awaitStatus(t, s.host, "third-")
		third.Kill(t)
		lab.Eventually(t, "its Lease to go", func() error {
			return lacks(s.Kubectl(t, "-n", namespace, "get", "leases").OK(t), "third-")
		})
		serves(t, firstSocket)
	})

	t.Run("a relay stands in for a node with no agent", func(t *testing.T) {
		site := s.lab.Host(t, "site")
		s.StandInNode(t, site)
		siteWeb, hidden := s.StandInPod(t, site, "site-web"), s.StandInPod(t, site, "hidden")
		site.Serve(t, site.Address(10250), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "kubelet") }))
		site.CutOff(t, hosts...)
		edge.AddRoute(t, site.PodCIDR(), site)
		agents[0].Restart(t, "--egress-allow="+siteWeb.Status.PodIP+","+site.IP.String()+":10250")
		agents[0].WaitReady(t)
		serves(t, firstSocket)
		wantError(t, reach(firstSocket, siteWeb), "502", "no agent is connected for node site")

		s.Kubectl(t, "label", "node", "edge", relayLabel+"=true").OK(t)
		s.WaitKubectl(t, siteWeb.Name, "get", "--raw", "/api/v1/namespaces/default/pods/site-web:8080/proxy/")
		first.WaitLog(t, "dialing "+webOf(siteWeb)+" via Session to edge")
		conn, err := connect(firstSocket, "site:10250")
		must(t, err)
		must(t, ask(conn, "kubelet"))
		if explained := s.host.Postern(t, "explain", "pod/default/site-web:8080").OK(t); !strings.Contains(explained, "edge") {
			t.Errorf("explain does not name the relay:\n%s", explained)
		}
		wantError(t, reach(firstSocket, hidden), "502", "no agent is connected for node site")
		wantError(t, reach(second.file("egress.sock"), siteWeb), "502", "no agent is connected for node site")
	})

	t.Run("a fail-closed webhook on every write blocks no start", func(t *testing.T) {
		// The webhook is behind the first server's tunnel to far, which needs a TokenReview, and a search that Leases would guide.
		account := s.project(t, s.agentPod(t, far, "agent-far"), "postern")
		s.addWebhook(t, far, "*", "*")
		lab.Eventually(t, "the webhook to block writes", func() error {
			return has(s.Kubectl(t, "create", "configmap", "probe", "--dry-run=server").Output(), "failed calling webhook")
		})
		first.Stop(t)
		second.Stop(t)
		first.Restart(t)
		second.Restart(t)
		b.set(hosts[1])
		s.startAgent(t, far, url, account, "--server-ca-file="+first.file("tls/tunnel-ca.crt")).WaitReady(t)
		b.set(hosts[:2]...)
		s.awaitWebhook(t)
		awaitReach(t, second.file("egress.sock"), farWeb)
	})
}
