//go:build linux

// Package trust tests who may join, who is turned away, and what stays secret.
package trust

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/integration/lab"
)

const (
	supervisorProtocol = "postern"
	sessionPath        = "/v1-postern/connect"
)

func TestMain(m *testing.M) { lab.Main(m, curlProgram) }

func startServer(t *testing.T, l *lab.Lab, args ...string) *lab.Server {
	t.Helper()
	return l.Host(t, "server").StartServer(t, append(args, "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--egress-selector-mode=pod")...)
}

func agentArgs(t *testing.T, server *lab.Server, host *lab.Host, more ...string) []string {
	t.Helper()
	return append([]string{lab.Postern.Path(t), "agent", "--disable-kubelet", "--debug", "--server", server.URL(), "--data-dir", host.DataDir}, more...)
}

func startAgent(t *testing.T, server *lab.Server, host *lab.Host, more ...string) *lab.Agent {
	t.Helper()
	agent := &lab.Agent{Process: host.Start(t, agentArgs(t, server, host, more...)...)}
	agent.WaitReady(t)
	return agent
}

func read(t *testing.T, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func keyPair(t *testing.T, dir, name string) *tls.Certificate {
	t.Helper()
	pair, err := tls.X509KeyPair(read(t, dir, name+".crt"), read(t, dir, name+".key"))
	if err != nil {
		t.Fatal(err)
	}
	return &pair
}

// ask calls the supervisor from host with a client certificate, which may be nil.
func ask(t *testing.T, server *lab.Server, host *lab.Host, cert *tls.Certificate, method, path, body string) string {
	t.Helper()
	config := join.TLSConfig(read(t, server.Host.DataDir, "server/tls/server-ca.crt"), cert)
	config.NextProtos = []string{supervisorProtocol, "http/1.1"}
	client := &http.Client{Transport: &http.Transport{DialContext: host.DialContext, TLSClientConfig: config, DisableKeepAlives: true}}
	request, err := http.NewRequestWithContext(t.Context(), method, server.URL()+path, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	response, err := client.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.Status + ": " + string(text)
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q lacks %q", text, part)
		}
	}
}

func podPath(name string) string { return "/api/v1/namespaces/default/pods/" + name + ":8080/proxy/" }

func TestJoining(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server := startServer(t, l)
	full, err := token.Parse(server.AgentToken(t))
	if err != nil {
		t.Fatal(err)
	}
	edge, stranger := l.Host(t, "edge"), l.Host(t, "stranger")
	edge.CutOff(t)
	agent := startAgent(t, server, edge, "--token", full.Password)
	server.StandInNode(t, edge)
	server.StandInPod(t, edge, "web")
	server.WaitKubectl(t, "web", "get", "--raw", podPath("web"))
	edgeCert := keyPair(t, filepath.Join(edge.DataDir, "agent"), "agent")

	t.Run("a bad token is refused with the cause", func(t *testing.T) {
		for given, cause := range map[string]string{
			"":           "has no token",
			"not-it":     "the token is wrong",
			"K10abc::x:": "64 hex digits",
			token.Token{CAHash: full.CAHash, User: "node", Password: "not-it"}.Text(): "the token is wrong",
			token.Full([]byte("other"), "node", full.Password).Text():                 "CA hash is " + full.CAHash,
		} {
			stranger.Run(t, agentArgs(t, server, stranger, "--token="+given)...).Fails(t, cause)
		}
	})

	t.Run("only a node certificate of this cluster opens a session", func(t *testing.T) {
		bundle, err := pki.NewBundle()
		if err != nil {
			t.Fatal(err)
		}
		foreign := t.TempDir()
		if err := bundle.Write(foreign); err != nil {
			t.Fatal(err)
		}
		other, err := pki.Open(foreign)
		if err != nil {
			t.Fatal(err)
		}
		forged, err := pki.NewKeeper(foreign, 0, nil).Ensure("forged", other.Agent, pki.Spec{CommonName: "edge", Serial: edgeCert.Leaf.Subject.SerialNumber, Client: true})
		if err != nil {
			t.Fatal(err)
		}
		for _, path := range []string{sessionPath, join.ServersPath} {
			contains(t, ask(t, server, stranger, nil, http.MethodGet, path, ""), "401", "no node certificate")
			for _, cert := range []*tls.Certificate{forged.Certificate(), keyPair(t, filepath.Join(edge.DataDir, "agent"), "kubelet-client")} {
				contains(t, ask(t, server, stranger, cert, http.MethodGet, path, ""), "401", "not a valid node certificate", "unknown authority")
			}
		}
		contains(t, ask(t, server, edge, edgeCert, http.MethodGet, join.ServersPath, ""), "200", server.Host.Address(6443))
	})

	t.Run("a node cannot take another's name", func(t *testing.T) {
		for _, given := range []string{full.Text(), lab.Token} {
			stranger.Run(t, agentArgs(t, server, stranger, "--token", given, "--node-name=edge")...).Fails(t, "node name edge belongs to another machine", "kubectl delete node edge")
		}
		startAgent(t, server, stranger, "--token", lab.Token).Stop(t)
		own := keyPair(t, filepath.Join(stranger.DataDir, "agent"), "agent")
		request := `{"node":{"name":"edge","tunnelOnly":true},"password":"0123456789abcdef"}`
		contains(t, ask(t, server, stranger, own, http.MethodPost, join.JoinPath, request), "401", "not that of node edge")
		contains(t, server.Kubectl(t, "get", "--raw", podPath("web")).OK(t), "web")
	})

	t.Run("an expiring token joins until it ends, and the node stays", func(t *testing.T) {
		create := func(ttl string) string {
			return strings.TrimSpace(server.Host.Postern(t, "token", "create", "--ttl", ttl, "--description", "site\x1b[2J").OK(t))
		}
		site, late := l.Host(t, "site"), l.Host(t, "late")
		valid, expired := create("1h"), create("1ns")
		joined := startAgent(t, server, site, "--token", valid)
		late.Run(t, agentArgs(t, server, late, "--token", expired)...).Fails(t, "the token expired at", "postern token create")

		list := server.Host.Postern(t, "token", "ls").OK(t)
		contains(t, list, "valid", "expired", "site?[2J")
		if _, secret, _ := strings.Cut(valid, "."); strings.Contains(list, secret) {
			t.Error("the list shows a secret")
		}
		server.Host.Postern(t, "token", "delete", valid).OK(t)
		server.Host.Postern(t, "token", "delete", valid).Fails(t, "no such token")
		late.Run(t, agentArgs(t, server, late, "--token", valid)...).Fails(t, "the token is wrong")
		joined.Restart(t)
		joined.WaitReady(t)
	})

	t.Run("no secret shows", func(t *testing.T) {
		shown := map[string]string{
			"the server's log": server.Log().String(),
			"the agent's log":  agent.Log().String(),
			"the Nodes":        server.Kubectl(t, "get", "nodes", "-o", "yaml").OK(t),
			"the child's log":  string(read(t, server.Host.DataDir, "logs/kube-apiserver.log")),
		}
		for _, file := range []string{"cmdline", "environ"} {
			shown["the child's "+file] = string(read(t, "/proc", fmt.Sprint(server.Host.Processes(t, "kube-apiserver")[0]), file))
		}
		nodePassword := strings.TrimSpace(string(read(t, edge.DataDir, "agent/node-password")))
		for place, text := range shown {
			for i, secret := range []string{lab.Token, full.Password, nodePassword, "PRIVATE KEY"} {
				if strings.Contains(text, secret) {
					t.Errorf("secret %d shows in %s", i, place)
				}
			}
		}
	})

	t.Run("deleting a Node ends its sessions until it joins by token", func(t *testing.T) {
		agent.Args = agentArgs(t, server, edge)
		agent.Restart(t)
		agent.WaitReady(t)
		stream := openStream(t, server, edge, "echo")

		server.Kubectl(t, "delete", "node", "edge").OK(t)
		if _, err := io.Copy(io.Discard, stream); os.IsTimeout(err) {
			t.Error("a stream outlived its Node")
		}
		agent.WaitLog(t, "node edge was deleted", "set token or token-file")
		agent.Stop(t)
		edge.Run(t, agent.Args...).Fails(t, "node edge was deleted", "must join by token again")

		server.StandInNode(t, edge)
		agent.Restart(t, "--token", full.Text())
		server.WaitKubectl(t, "web", "get", "--raw", podPath("web"))
		contains(t, ask(t, server, edge, edgeCert, http.MethodGet, sessionPath, ""), "401", "was deleted")
	})
}
