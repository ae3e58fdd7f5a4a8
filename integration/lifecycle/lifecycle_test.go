//go:build linux

// Package lifecycle tests how a server starts, keeps its children, and stops.
package lifecycle

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func oneChild(t *testing.T, server *lab.Server, name string, not int) (pid int) {
	t.Helper()
	lab.Eventually(t, "one new "+name, func() error {
		pids := server.Host.Processes(t, name)
		if len(pids) != 1 || pids[0] == not {
			return fmt.Errorf("it runs as %v", pids)
		}
		pid = pids[0]
		return nil
	})
	return pid
}

func TestServerKeepsItsChildrenAndLeavesNone(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host := l.Host(t, "server")
	kubeconfig := filepath.Join(host.Dir, "shared", "admin.yaml")
	server := host.StartServer(t, "--disable-agent", "--kube-apiserver-arg=profiling=true",
		"--write-kubeconfig="+kubeconfig, "--write-kubeconfig-mode=644")
	server.WaitReady(t)
	admin := host.Cluster(kubeconfig)
	children := []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"}

	t.Run("the kubeconfig stands alone and names loopback", func(t *testing.T) {
		text, _ := os.ReadFile(kubeconfig)
		info, err := os.Stat(kubeconfig)
		if err != nil || info.Mode() != 0o644 || !strings.Contains(string(text), "https://127.0.0.1:6443") || !strings.Contains(string(text), "client-key-data") {
			t.Errorf("the kubeconfig is %v, %v", info, err)
		}
	})
	t.Run("a user's flag overrides ours", func(t *testing.T) {
		admin.Kubectl(t, "get", "--raw", "/debug/pprof/").OK(t)
	})
	t.Run("the kubernetes Service leads to the public port", func(t *testing.T) {
		admin.WaitKubectl(t, host.Address(6443), "get", "endpointslice", "kubernetes", "-o", "jsonpath={.endpoints[*].addresses[0]}:{.ports[0].port}")
	})
	t.Run("a second process cannot share the data directory", func(t *testing.T) {
		host.Run(t, server.Args...).Fails(t, "is in use by another postern process")
	})
	t.Run("a child that dies is restarted", func(t *testing.T) {
		first := oneChild(t, server, "kube-scheduler", 0)
		if err := syscall.Kill(first, syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
		oneChild(t, server, "kube-scheduler", first)
		server.WaitLog(t, "kube-scheduler exited; restarting it", "killed")
	})

	admin.Kubectl(t, "create", "configmap", "kept").OK(t)
	server.Kill(t)
	for _, name := range children {
		lab.Eventually(t, name+" ends with a killed server", func() error {
			if pids := host.Processes(t, name); len(pids) > 0 {
				return fmt.Errorf("it runs as %v", pids)
			}
			return nil
		})
	}

	server.Restart(t, "--supervisor-port=9345")
	server.WaitReady(t)
	admin.Kubectl(t, "get", "configmap", "kept").OK(t)
	t.Run("with a port of its own, agents still find the API", func(t *testing.T) {
		edge := l.Host(t, "edge")
		edge.StartAgent(t, server, "--disable-kubelet", "--server=https://"+host.Address(9345)).WaitReady(t)
		edge.Cluster(filepath.Join(edge.DataDir, "agent", "kubelet.kubeconfig")).WaitKubectl(t, "system:node:edge", "auth", "whoami")
	})

	if code := server.Stop(t); code != 0 || len(server.Log().Lines("stop was not clean")) > 0 {
		t.Errorf("SIGTERM gave status %d and %v", code, server.Log().Lines("stop was not clean"))
	}
	for _, name := range children {
		if pids := host.Processes(t, name); len(pids) > 0 {
			t.Errorf("%s outlived a clean stop as %v", name, pids)
		}
	}
}

func TestABadStartEndsInOneLineWithTheCause(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	for i, c := range []struct {
		name, taken string
		args, want  []string
	}{
		{"missing program", "", []string{"--kube-bin-dir=/nowhere"}, []string{"kube-apiserver is not in /nowhere", "kube-bin-dir"}},
		{"API port in use", ":6443", nil, []string{"6443", "already in use", "https-listen-port"}},
		{"supervisor port in use", ":9345", []string{"--supervisor-port=9345"}, []string{"9345", "in use"}},
		{"etcd port in use", "127.0.0.1:2379", nil, []string{"2379", "in use"}},
		{"scheduler port in use", "127.0.0.1:10259", nil, []string{"10259", "kube-scheduler-arg"}},
		{"socket path too long", "", []string{"--egress-socket=/run/" + strings.Repeat("x", 107)}, []string{"107 bytes", "egress-socket"}},
		{"child refuses a flag", "", []string{"--kube-apiserver-arg=no-such-flag"}, []string{"kube-apiserver keeps failing", "unknown flag: --no-such-flag"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			host := l.Host(t, fmt.Sprint("server", i))
			host.Env = append(host.Env, "PATH=/usr/sbin")
			if c.taken != "" {
				host.Listen(t, c.taken)
			}
			server := host.StartServer(t, append([]string{"--disable-agent"}, c.args...)...)
			code := server.Wait(t)
			log := strings.TrimSpace(server.Log().String())
			last := log[strings.LastIndex(log, "\n")+1:]
			if code != 1 || !strings.HasPrefix(last, "Error: ") || strings.Contains(log, "goroutine ") || strings.Contains(last, "could not build") {
				t.Fatalf("status %d, with the log:\n%s", code, log)
			}
			for _, want := range c.want {
				if !strings.Contains(last, want) {
					t.Errorf("%q lacks %q", last, want)
				}
			}
		})
	}
}
