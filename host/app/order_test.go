package app

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controlplane"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/node"
)

var discard = slog.New(slog.DiscardHandler)

// passedChecks stands in for the preflight checks, which need root, programs and free ports.
var passedChecks = fx.Replace(&node.Machine{}, controlplane.Programs{},
	controlplane.Ports{Advertised: netip.MustParseAddr("127.0.0.1"), API: 6443, Supervisor: 9345})

func configure(t *testing.T, role config.Role, args ...string) (*config.Config, datadir.Dir) {
	t.Helper()
	// t.TempDir is too long for a socket's path.
	path, err := os.MkdirTemp("", "app")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(path) })
	cfg, err := config.Parse(role, append(args, "--data-dir", path, "--node-name", "a", "--node-ip", "192.0.2.1", "--metrics-address", "127.0.0.1:0")...)
	if err != nil {
		t.Fatal(err)
	}
	lock, err := datadir.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = lock.Close() })
	return cfg, lock.Dir
}

// silentServer takes connections and never answers, so whatever asks it waits.
func silentServer(t *testing.T) (url string, asked <-chan struct{}) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	first := make(chan struct{})
	go func() {
		if conn, err := listener.Accept(); err == nil {
			close(first)
			<-t.Context().Done()
			_ = conn.Close()
		}
	}()
	return "https://" + listener.Addr().String(), first
}

// A new step belongs in these lists. The stop runs through them backwards.
func TestTheStartOrderDoesNotDependOnTheListOfModules(t *testing.T) {
	url, asked := silentServer(t)
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	text := fmt.Sprintf("{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", url)
	if err := os.WriteFile(kubeconfig, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	const token = "--token=a-token-that-is-long-enough"
	accessLog := "--access-log=" + filepath.Join(t.TempDir(), "access.log")
	for name, role := range map[string]struct {
		role    config.Role
		args    []string
		modules func(*config.Config) []fx.Option
		want    string
	}{
		"server": {config.RoleServer, []string{accessLog, "--embedded-registry"}, serverModules, `
			admin socket
			child programs
			config reload
			firewall check
			metrics port
			access log
			certificate renewal
			datastore
			identity changes
			keys for Secrets
			node records
			policies
			relay
			revoked nodes
			rollout reports
			scrub requests
			server list
			tunnel server
			supervisor port
			open connections
			egress socket
			metrics API
			API server
			informers
			controller manager and scheduler
			CA rotation
			first list
			join
			list this server
			open streams
			revocations
			scheduled snapshots
			shared images
			tunnels
			node programs
			admin routes
			health checks
			ready message`},
		"agent": {config.RoleAgent, []string{token, "--server", url}, agentModules, `
			admin socket
			child programs
			config reload
			metrics port
			join
			tunnels
			node programs
			admin routes
			health checks
			ready message`},
		"attached server": {config.RoleServer, []string{token, "--kubeconfig", kubeconfig, "--egress-listen=127.0.0.1:8131", "--egress-grpc-socket=/run/grpc.sock"},
			func(*config.Config) []fx.Option { return attachedServerModules }, `
			admin socket
			config reload
			metrics port
			certificate renewal
			policies
			service-account keys
			tunnel server
			supervisor port
			open connections
			egress gRPC socket
			egress port
			egress socket
			informers
			list this server
			open streams
			admin routes
			health checks
			ready message`},
		"attached agent": {config.RoleAgent, []string{token, "--kubeconfig", kubeconfig, "--server", url},
			func(*config.Config) []fx.Option { return attachedAgentModules }, `
			admin socket
			config reload
			metrics port
			tunnels
			admin routes
			health checks
			ready message`},
	} {
		t.Run(name, func(t *testing.T) {
			cfg, dir := configure(t, role.role, role.args...)
			want := strings.Split(strings.TrimSpace(strings.ReplaceAll(role.want, "\t", "")), "\n")
			modules := slices.Clone(role.modules(cfg))
			if !cfg.Attached() {
				modules = append(modules, passedChecks)
			}
			random := rand.New(rand.NewPCG(1, 2))
			for range 8 {
				_, steps, err := assemble(t.Context(), cfg, dir, discard, modules...)
				if err != nil || !slices.Equal(steps, want) {
					t.Fatalf("got %v and this order:\n%s", err, strings.Join(steps, "\n"))
				}
				random.Shuffle(len(modules), func(i, j int) { modules[i], modules[j] = modules[j], modules[i] })
			}
		})
	}
	select {
	case <-asked:
		t.Error("a constructor used the network")
	default:
	}
}

func TestAFailedCheckComesBeforeAnythingIsWritten(t *testing.T) {
	lacking := errors.New("no kubelet")
	checks := fx.Options(fx.Replace(controlplane.Programs{}, controlplane.Ports{}), fx.Decorate(func() (*node.Machine, error) { return nil, lacking }))
	cfg, dir := configure(t, config.RoleServer)
	modules, random := append(serverModules(cfg), checks), rand.New(rand.NewPCG(3, 4))
	for range 20 {
		random.Shuffle(len(modules), func(i, j int) { modules[i], modules[j] = modules[j], modules[i] })
		if _, _, err := assemble(t.Context(), cfg, dir, discard, modules...); !errors.Is(err, lacking) {
			t.Fatalf("got %v", err)
		}
		if _, err := bootstrap.Read(dir); err == nil {
			t.Fatal("the CA keys were written")
		}
	}
}

func TestAJoiningServerWaitsForItsPeerBeforeItIsConstructed(t *testing.T) {
	url, asked := silentServer(t)
	programs := t.TempDir()
	if err := os.WriteFile(filepath.Join(programs, "kube-apiserver"), []byte("#!/bin/sh\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_ = free.Close()
	cfg, dir := configure(t, config.RoleServer, "--token=secret", "--server", url, "--kube-bin-dir", programs, "--bind-address=127.0.0.1",
		fmt.Sprint("--https-listen-port=", free.Addr().(*net.TCPAddr).Port), "--disable-agent", "--disable-scheduler", "--disable-controller-manager")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		ended <- Run(ctx, cfg, dir, discard, fx.Invoke(func() { t.Error("the server was constructed") }))
	}()
	select {
	case <-asked:
	case err := <-ended:
		t.Fatalf("it ended with %v", err)
	}
	conn, err := net.Dial("unix", admin.Socket(dir, cfg.Role))
	if err != nil {
		t.Fatalf("the admin socket is closed during the wait: %v", err)
	}
	_ = conn.Close()
	cancel()
	if err := <-ended; err != nil {
		t.Errorf("a stop during the wait gave %v", err)
	}
}
