//go:build linux

package lab

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Token is the server token of every server that [Host.StartServer] starts, unless the test gives another.
const Token = "lab-server-token"

// A Server is a running `postern server`, and a way into its API.
type Server struct {
	*Process
	*Cluster
}

// An Agent is a running `postern agent`.
type Agent struct{ *Process }

// Postern runs a postern command, such as status, against the host's data directory.
func (h *Host) Postern(t T, args ...string) Result {
	t.Helper()
	return h.Run(t, slices.Concat([]string{h.Build.Path(t)}, args, []string{"--data-dir=" + h.DataDir})...)
}

// StartServer starts `postern server` with the host's data directory and [Token], and does not wait for it.
func (h *Host) StartServer(t T, args ...string) *Server {
	t.Helper()
	h.sharePolicyCache(t)
	p := h.Start(t, h.posternArgs(t, "server", Token, args)...)
	cluster := h.Cluster(filepath.Join(h.DataDir, "kubeconfig.yaml"))
	server := &Server{Process: p, Cluster: cluster}
	cluster.await = server.WaitReady
	return server
}

// JoinServer starts a further server of first's cluster, once first is ready.
func (h *Host) JoinServer(t T, first *Server, args ...string) *Server {
	t.Helper()
	first.WaitReady(t)
	return h.StartServer(t, append([]string{"--server=" + first.URL()}, args...)...)
}

// StartAgent starts `postern agent` with the server's agent token, once the server is ready. It does not wait for the agent.
func (h *Host) StartAgent(t T, server *Server, args ...string) *Agent {
	t.Helper()
	args = append([]string{"--server=" + server.URL()}, args...)
	return &Agent{h.Start(t, h.posternArgs(t, "agent", server.AgentToken(t), args)...)}
}

func (h *Host) posternArgs(t T, role, token string, args []string) []string {
	t.Helper()
	line := []string{h.Build.Path(t), role, "--data-dir=" + h.DataDir, "--kube-bin-dir=" + kubeBinDir(), "--debug"}
	if !slices.ContainsFunc(args, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return name == "--token" || name == "--token-file"
	}) {
		line = append(line, "--token="+token)
	}
	return append(line, args...)
}

// WaitReady waits until the server says that it is ready, since its last start.
func (s *Server) WaitReady(t T) {
	t.Helper()
	s.WaitLog(t, "Postern server is ready")
}

// WaitReady waits until the agent says that it has a session, since its last start.
func (a *Agent) WaitReady(t T) {
	t.Helper()
	a.WaitLog(t, "Postern agent is ready")
}

// URL is where nodes join, with the default port.
func (s *Server) URL() string { return "https://" + s.Host.Address(6443) }

// EgressSocket is the default path of the egress socket, which the test can dial.
func (s *Server) EgressSocket() string { return filepath.Join(s.Host.DataDir, "server", "egress.sock") }

// AgentToken returns the token that joins agents, once the server is ready.
func (s *Server) AgentToken(t T) string {
	t.Helper()
	s.WaitReady(t)
	token, err := os.ReadFile(filepath.Join(s.Host.DataDir, "server", "agent-token"))
	must(t, "reading the agent token", err)
	return strings.TrimSpace(string(token))
}
