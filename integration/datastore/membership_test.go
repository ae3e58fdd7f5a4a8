//go:build linux

package datastore

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/integration/lab"
)

// balance puts the servers behind one address on the hub, in turn.
func balance(t *testing.T, l *lab.Lab, hosts ...*lab.Host) (url string) {
	var turn atomic.Uint64
	go lab.Relay(l.Hub.Listen(t, l.Hub.Address(6443)), func() (conn net.Conn, err error) {
		for range hosts {
			if conn, err = l.Hub.DialContext(t.Context(), "tcp", hosts[turn.Add(1)%uint64(len(hosts))].Address(6443)); err == nil {
				break
			}
		}
		return conn, err
	})
	return "https://" + l.Hub.Address(6443)
}

func TestServersJoinAndLeave(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	args := with(bare, "--egress-selector-mode=pod")
	hosts := []*lab.Host{l.Host(t, "a"), l.Host(t, "b"), l.Host(t, "c")}
	a := hosts[0].StartServer(t, args...)
	stranger := l.Host(t, "stranger")

	// Both agents are told of one address while there is one server. The second can reach nothing but that address.
	near, far := l.Host(t, "near"), l.Host(t, "far")
	far.Partition(t, hosts...)
	agents := []*lab.Agent{
		near.StartAgent(t, a, "--disable-kubelet"),
		far.StartAgent(t, a, "--disable-kubelet", "--server="+balance(t, l, hosts...)),
	}
	for _, agent := range agents {
		agent.WaitReady(t)
		agent.Host.CutOff(t)
		a.StandInNode(t, agent.Host)
		a.StandInPod(t, agent.Host, agent.Host.Name)
	}
	followed := func(t *testing.T, servers ...*lab.Server) {
		t.Helper()
		for _, agent := range agents {
			name := agent.Host.Name
			for _, s := range servers {
				s.WaitKubectl(t, name, "get", "--raw", "/api/v1/namespaces/default/pods/"+name+":8080/proxy/")
			}
			agent.Host.Cluster(filepath.Join(dirOf(agent.Host).Agent(), "kubelet.kubeconfig")).WaitKubectl(t, name, "get", "node", name)
		}
	}

	t.Run("the agent token opens neither the CA keys nor etcd", func(t *testing.T) {
		refused(t, stranger.JoinServer(t, a, with(args, "--token="+a.AgentToken(t))...), "agent token, which cannot join a server")
		if _, err := os.Stat(dirOf(stranger).TLS()); err == nil {
			t.Fatal("the refused server has keys")
		}
		ask := func(port uint16, certificate ...tls.Certificate) error {
			client := near.HTTPClient()
			client.Transport.(*http.Transport).TLSClientConfig = &tls.Config{
				InsecureSkipVerify: true, // the test is of what the server accepts
				NextProtos:         []string{"h2", "http/1.1"},
				// Offer it even though the server asks for another authority's.
				GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
					return &append(certificate, tls.Certificate{})[0], nil
				},
			}
			response, err := client.Get("https://" + a.Host.Address(port) + "/version")
			if err == nil {
				_ = response.Body.Close()
			}
			return err
		}
		load := func(base string) tls.Certificate {
			pair, err := tls.LoadX509KeyPair(base+".crt", base+".key")
			must(t, err)
			return pair
		}
		must(t, ask(2380, load(filepath.Join(dirOf(a.Host).TLS(), "etcd", "peer-server-client"))))
		keys, _ := filepath.Glob(filepath.Join(dirOf(near).Agent(), "*.key"))
		if len(keys) < 3 {
			t.Fatalf("the agent has only the keys %v", keys)
		}
		for _, port := range []uint16{2379, 2380} {
			lab.Eventually(t, "etcd to demand a certificate", func() error { return wantText(ask(port), "certificate required") })
			for _, key := range keys {
				lab.Eventually(t, "etcd to refuse "+key, func() error {
					return wantText(ask(port, load(strings.TrimSuffix(key, ".key"))), "unknown certificate authority")
				})
			}
		}
	})
	t.Run("other settings are refused by name", func(t *testing.T) {
		for _, setting := range []string{"egress-selector-mode=cluster", "cluster-cidr=10.52.0.0/16", "service-cidr=10.53.0.0/16", "cluster-domain=example.test"} {
			key, value, _ := strings.Cut(setting, "=")
			refused(t, stranger.JoinServer(t, a, with(args, "--"+setting)...), fmt.Sprintf("%s is %q here", key, value), "all servers must agree")
		}
		refused(t, stranger.JoinServer(t, a, with(args, "--node-name=a")...), "a server named a is already a member")
		waitVoters(t, a, "a")
	})

	// A joiner dies as a learner. Two more arrive at once, behind it.
	killJoiner(t, stranger, a, func(log string) bool { return strings.Contains(log, "Joined etcd as a learner") })
	b, c := hosts[1].JoinServer(t, a, args...), hosts[2].JoinServer(t, a, args...)
	a.WaitLog(t, "Evicted a stuck etcd learner", stranger.Address(2380))
	waitReady(t, b, c)
	waitVoters(t, a, "a", "b", "c")
	followed(t, a, b, c)
	const tunnelCondition = `jsonpath={range .status.conditions[?(@.type=="TunnelConnected")]}{.status} {.reason}{end}`
	connectedSince := func(s *lab.Server) string {
		s.WaitKubectl(t, "True Connected", "get", "node", "far", "-o", tunnelCondition)
		return s.Kubectl(t, "get", "node", "far", "-o", `jsonpath={.status.conditions[?(@.type=="TunnelConnected")].lastTransitionTime}`).OK(t)
	}
	since := connectedSince(c)
	if b.AgentToken(t) != a.AgentToken(t) {
		t.Fatal("the servers have different agent tokens")
	}

	t.Run("a member that comes back with other settings is refused", func(t *testing.T) {
		c.Restart(t, "--cluster-domain=example.test")
		refused(t, c, "Error:", `cluster-domain is "example.test" here`)
	})
	t.Run("one that lost its data takes its own place", func(t *testing.T) {
		must(t, os.RemoveAll(dirOf(c.Host).DB()))
		c.Restart(t, "--cluster-domain=cluster.local")
		c.WaitLog(t, "Removed the former etcd member at this address")
		c.WaitReady(t)
		waitVoters(t, a, "a", "b", "c")
	})

	// The server that the first agent was told of goes, and the agent restarts without it.
	for _, h := range hosts {
		b.StandInNode(t, h, func(node *corev1.Node) { node.Labels = map[string]string{"node-role.kubernetes.io/etcd": "true"} })
	}
	a.Stop(t)
	agents[0].Restart(t)
	followed(t, b, c)

	t.Run("a removal that would lose the quorum is refused", func(t *testing.T) {
		b.Host.Postern(t, "member", "remove", "c").Fails(t, "would lose its quorum", "with a down")
		b.Host.Postern(t, "member", "remove", "nobody").Fails(t, "no such etcd member")
		b.Kubectl(t, "delete", "node", "c").OK(t)
		b.WaitKubectl(t, "would lose its quorum", "get", "events", "--field-selector=reason=EtcdMemberNotRemoved")
		if got := members(t, b); len(got) != 3 {
			t.Fatalf("%+v", got)
		}
	})
	t.Run("deleting a server's Node removes its member", func(t *testing.T) {
		b.Kubectl(t, "delete", "node", "a").OK(t)
		waitVoters(t, b, "b", "c")
		a.Restart(t)
		refused(t, a, "was removed from the etcd cluster", "to rejoin")
	})
	t.Run("a removed server stops, and agents let it go", func(t *testing.T) {
		c.Host.Postern(t, "member", "remove", "c").OK(t)
		refused(t, c, "was removed from the etcd cluster")
		waitVoters(t, b, "b")
		b.Host.Postern(t, "member", "remove", "b").Fails(t, "only voting member")
		b.WaitKubectl(t, "["+b.Host.IP.String()+"]", "get", "endpointslice", "kubernetes", "-o", "jsonpath=[{.endpoints[*].addresses[0]}]")
		followed(t, b)

		// For as long as another server takes to rejoin, nobody dials the one that left.
		var dials atomic.Int64
		listener := c.Host.Listen(t, c.Host.Address(6443))
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				if strings.HasPrefix(conn.RemoteAddr().String(), near.IP.String()+":") {
					dials.Add(1)
				}
				_ = conn.Close()
			}
		}()
		must(t, os.RemoveAll(dirOf(a.Host).DB()))
		a.Restart(t)
		refused(t, a, "has run before", "set server")
		a.Restart(t, "--server="+b.URL())
		followed(t, a, b)
		if dials.Load() > 0 {
			t.Fatalf("the agent dialled the removed server %d times", dials.Load())
		}
	})
	t.Run("TunnelConnected turns false only for a node that no server has", func(t *testing.T) {
		agents[0].Stop(t)
		a.WaitKubectl(t, "False AgentStopped", "get", "node", "near", "-o", tunnelCondition)
		a.WaitKubectl(t, "False NoAgent", "get", "node", "b", "-o", tunnelCondition)
		if now := connectedSince(a); now != since {
			t.Errorf("far was connected since %s, and now since %s", since, now)
		}
		// Many scripts take the last condition for Ready.
		if last := a.Kubectl(t, "get", "node", "near", "-o", "jsonpath={.status.conditions[-1].type}").OK(t); last != "Ready" {
			t.Errorf("the last condition is %s", last)
		}
		agents[0].Restart(t)
		a.WaitKubectl(t, "True Connected", "get", "node", "near", "-o", tunnelCondition)
	})
}

func TestAnEvictedLearnerJoinsAnew(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a, h := l.Host(t, "a").StartServer(t, bare...), l.Host(t, "b")
	createMap(t, a, "before")
	killJoiner(t, h, a, func(string) bool { return datastore.HasData(dirOf(h).Etcd()) })
	a.WaitLog(t, "Evicted a stuck etcd learner")
	b := h.JoinServer(t, a, bare...)
	b.WaitLog(t, "evicted from etcd", "joining again")
	wantMaps(t, b, "before")
	waitVoters(t, a, "a", "b")
}

// killJoiner has the host join first's cluster, and kills it at the first line of its log at which due holds.
func killJoiner(t *testing.T, h *lab.Host, first *lab.Server, due func(log string) bool) {
	t.Helper()
	joiner := startStepper(t, h, with(first.Args, "--data-dir="+h.DataDir, "--server="+first.URL(), "--debug"))
	for ; joiner.hold(t) && !due(joiner.log.String()); joiner.release() {
	}
	joiner.kill()
	if got := members(t, first); len(got) != 2 || got[0].Role != datastore.RoleLearner {
		t.Fatalf("want a learner beside the first server, got %+v after:\n%s", got, &joiner.log)
	}
}

func wantText(err error, text string) error {
	if err == nil || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("want an error that says %q, got %w", text, err)
	}
	return nil
}
