//go:build linux

package attached_test

import (
	"strings"
	"testing"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
)

// refused checks that an agent is told the cause, and opens no session.
func refused(t *testing.T, agent *lab.Agent, cause ...string) {
	t.Helper()
	agent.WaitLog(t, cause...)
	agent.Stop(t)
	if opened := agent.Log().Lines("Tunnel to server open"); len(opened) > 0 {
		t.Fatalf("it was admitted: %q", opened)
	}
}

func certificateFlags(leaf *pki.Leaf) []string {
	return []string{"--client-cert-file=" + leaf.CertFile, "--client-key-file=" + leaf.KeyFile}
}

func TestAgentsProveTheirNode(t *testing.T) {
	t.Parallel()
	s := newStock(t, "attached/egress-http-connect.yaml")
	a, webA := s.node(t, "a")
	b, webB := s.node(t, "b")
	c, webC := s.node(t, "c")
	serving := s.issue(t, "tunnel", pki.Spec{CommonName: "tunnel", Hosts: []string{s.host.IP.String()}, Server: true})
	// In pod mode an agent dials only the pods that it knows to be its own.
	postern := startServer(t, s.host, "--kubeconfig="+s.forServer, "--egress-selector-mode=pod", "--agent-ca-file="+s.ca.CertFile,
		"--tls-cert-file="+serving.CertFile, "--tls-key-file="+serving.KeyFile).await(t)
	socket, url := postern.file("egress.sock"), postern.url()
	podA := s.agentPod(t, a, "agent-a")
	accountA, joinToken := s.project(t, podA, "postern"), "--token-file="+postern.file("agent-token")
	certificateB := certificateFlags(s.client(t, "system:node:b", "system:nodes"))
	gone := s.agentPod(t, a, "gone")
	accountOfGone := s.project(t, gone, "postern")
	s.Kubectl(t, "-n", namespace, "delete", "pod", gone.Name).OK(t)

	t.Run("a token bound to one node opens no session as another", func(t *testing.T) {
		refused(t, s.startAgent(t, a, url, accountA, "--node-name=b"), "401", "bound to node a, so it cannot open a session as b")
		wantError(t, reach(socket, webB), "502", "no agent is connected for node b")
	})
	t.Run("other credentials that will not do", func(t *testing.T) {
		stranger := s.CreatePod(t, a, "stranger")
		stranger.Spec.ServiceAccountName = "default"
		for cause, args := range map[string][]string{
			"not for the audience postern":                                   {s.project(t, podA, "https")},
			"only system:serviceaccount:postern-system:postern-agent admits": {s.project(t, stranger, "postern")},
			"its pod may be gone":                                            {accountOfGone},
			"certificate is bound to node b":                                 certificateB,
			"not for a node":                                                 certificateFlags(s.client(t, "a")),
			"the token is wrong":                                             {"--token=not-the-token"},
			"not valid under server-ca-file":                                 {accountA, "--server-ca-file=" + postern.file("tls/egress-ca.crt")},
		} {
			t.Run(cause, func(t *testing.T) { refused(t, s.startAgent(t, a, url, args...), cause) })
		}
	})

	agents := []*lab.Agent{s.startAgent(t, a, url, accountA), s.startAgent(t, b, url, certificateB...), s.startAgent(t, c, url, joinToken)}
	allReached := func(t *testing.T) {
		t.Helper()
		for _, agent := range agents {
			agent.WaitReady(t)
		}
		must(t, reach(socket, webA))
		must(t, reach(socket, webB))
		must(t, reach(socket, webC))
	}
	t.Run("by service account, certificate and join token", func(t *testing.T) {
		allReached(t)
		awaitStatus(t, s.host, "1 by service-account token, 1 by certificate, 1 by join token")
	})
	t.Run("the join token displaces no proved agent", func(t *testing.T) {
		refused(t, s.startAgent(t, c, url, joinToken, "--node-name=a"), "the join token cannot displace")
	})
	t.Run("the serving certificate is reloaded", func(t *testing.T) {
		conn, err := connect(socket, webOf(webA))
		must(t, err)
		s.lab.Resolve(t, "tunnel.lab.test", s.host.IP)
		byName := s.startAgent(t, b, "https://tunnel.lab.test:9345", certificateB...)
		byName.WaitLog(t, "not valid under the kubeconfig's CA")
		s.issue(t, "tunnel", pki.Spec{CommonName: "tunnel", Hosts: []string{s.host.IP.String(), "tunnel.lab.test"}, Server: true})
		byName.WaitReady(t)
		byName.Stop(t)
		must(t, ask(conn, webA.Name))
	})

	t.Run("while the API server is down", func(t *testing.T) {
		unused := s.project(t, podA, "postern")
		awaitStatus(t, s.host, "1 cached")
		s.apiServer.Kill(t)
		awaitStatus(t, s.host, "routes follow the last index")
		allReached(t)
		// A token that the server has never seen cannot be in any cache of reviews.
		agents[0].Restart(t, unused)
		agents[1].Restart(t)
		agents[2].Restart(t)
		allReached(t)
		postern.WaitLog(t, "checking them by its cached signing keys")
		stale := s.startAgent(t, a, url, accountOfGone)
		refused(t, stale, "401")

		postern.Restart(t)
		for _, node := range []string{"a", "b", "c"} {
			postern.WaitLog(t, "Tunnel agent connected", "node="+node)
		}
		wantError(t, reach(socket, webA), "503", "not ready")
		s.apiServer.Restart(t)
		postern.await(t)
		allReached(t)
	})

	t.Run("a session ends with the pod of its token", func(t *testing.T) {
		log := agents[0].Log().FromNow()
		s.awaitAPI(t)
		s.Kubectl(t, "-n", namespace, "delete", "pod", podA.Name).OK(t)
		log.Wait(t, "401", "its pod may be gone")
		wantError(t, reach(socket, webA), "502")
	})

	for _, secret := range []string{read(t, strings.TrimPrefix(accountA, "--service-account-token-file=")), read(t, postern.file("agent-token"))} {
		secret = strings.TrimSpace(secret)
		for _, log := range []lab.Log{postern.Log(), agents[0].Log(), agents[2].Log()} {
			if leaks := log.Lines(secret[len(secret)-20:]); len(leaks) > 0 {
				t.Errorf("a token is in %s", log.Path())
			}
		}
	}
}
