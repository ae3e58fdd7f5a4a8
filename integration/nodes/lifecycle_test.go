//go:build linux

package nodes_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/integration/lab"
)

// processes returns the command line of each process of a program on the host, after its PID.
func processes(t *testing.T, h *lab.Host, program string) (found [][]string) {
	t.Helper()
	entries, err := os.ReadDir(h.Path("/proc"))
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		line, _ := os.ReadFile(filepath.Join(h.Path("/proc"), entry.Name(), "cmdline"))
		if args := strings.Split(string(line), "\x00"); filepath.Base(args[0]) == program {
			found = append(found, append([]string{entry.Name()}, args...))
		}
	}
	return found
}

// onlyProcess waits until exactly one process of a program runs.
func onlyProcess(t *testing.T, h *lab.Host, program string) (process []string) {
	t.Helper()
	lab.Eventually(t, "one "+program+" on "+h.Name, func() error {
		found := processes(t, h, program)
		if len(found) != 1 {
			return fmt.Errorf("there are %v", found)
		}
		process = found[0]
		return nil
	})
	return process
}

func flagValue(args []string, flag string) string {
	for _, arg := range args {
		if value, ok := strings.CutPrefix(arg, flag+"="); ok {
			return value
		}
	}
	return ""
}

// networkState is everything on a host that killall must put back as it was.
func networkState(t *testing.T, h *lab.Host) string {
	t.Helper()
	const script = `ip -o link | cut -d' ' -f2; ip route; ip -6 route | grep -v ^fe80
		(iptables-save; ip6tables-save) | grep -v -e '^#' -e '^[*]' -e ^COMMIT -e '^:[A-Z]* [AD]'
		cut -d' ' -f2 /proc/mounts | grep -e ^/run/ -e ^/var/lib/kubelet/ -e "^$0/"; true`
	return h.Run(t, "sh", "-c", script, h.DataDir).OK(t)
}

func TestPodsOutliveTheAgentUntilKillall(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, edge := nodeHost(t, l, "server"), nodeHost(t, l, "edge")
	// A firewall such as Docker leaves, and a rule of the operator's own.
	edge.Run(t, "sh", "-ec", `iptables -P FORWARD DROP; ip6tables -P FORWARD DROP
		iptables -A INPUT -p udp --dport 9 -m comment --comment "not -j KUBE-FIREWALL" -j DROP`).OK(t)
	clean := networkState(t, edge)
	edge.WriteFile(t, filepath.Join(edge.DataDir, "agent/images/cut-short.tar.gz"), "\x1f\x8b\x08")
	c := newCluster(t, l, host.StartServer(t, append([]string{"--flannel-backend=host-gw", "--disable=coredns"}, dualStack...)...))
	agent := edge.StartAgent(t, c.Server)
	c.waitNode(t, "server", takesPods)
	c.waitNode(t, "edge", takesPods)
	c.Apply(t, podOn("server", "local")+podManifest("web", podSpec("nodeName: edge, volumes: [{name: data, emptyDir: {}}],",
		"ports: [{containerPort: 8080, hostPort: 8080}], volumeMounts: [{name: data, mountPath: /data}],")))
	local, web := c.waitPod(t, "local"), c.waitPod(t, "web")
	c.waitExec(t, "web", "", "echo precious > /data/file")
	children := []string{"containerd", "kubelet", "kube-proxy"}

	t.Run("a broken archive is reported and holds up no other", func(t *testing.T) {
		agent.WaitLog(t, "Some images were not imported", "cut-short.tar.gz")
	})
	t.Run("pods reach each other over host-gw", func(t *testing.T) {
		c.checkPodsReachEachOther(t, local, web)
		if routes := edge.Run(t, "ip", "route", "get", local.Status.PodIP).OK(t); !strings.Contains(routes, "via "+host.IP.String()) {
			t.Errorf("the route to the other node's pod is %s", routes)
		}
	})
	t.Run("routes and rules come back after a firewall reload", func(t *testing.T) {
		edge.Run(t, "sh", "-ec", "ip route flush proto 80; iptables -F POSTERN-FORWARD; iptables -D FORWARD -j POSTERN-FORWARD").OK(t)
		c.waitExec(t, "web", "local", "timeout 3 wget -qO- "+podURL(local.Status.PodIP))
		edge.Run(t, "iptables", "-C", "FORWARD", "-j", "POSTERN-FORWARD").OK(t)
	})
	pid := onlyProcess(t, edge, "workload")[0]
	for _, way := range []string{"SIGTERM", "SIGKILL"} {
		t.Run("after "+way+" the pods run on and no child runs twice", func(t *testing.T) {
			if way == "SIGKILL" {
				agent.Kill(t)
			} else if status := agent.Stop(t); status != 0 {
				t.Errorf("the agent exits with %d", status)
			}
			lab.Eventually(t, "the children to end", func() (err error) {
				for _, child := range children {
					if found := processes(t, edge, child); len(found) > 0 {
						err = errors.Join(err, fmt.Errorf("%v runs", found))
					}
				}
				return err
			})
			waitGet(t, host, podURL(web.Status.PodIP), "web")

			agent.Restart(t)
			// A new pod shows that the new kubelet has been through all that it found.
			probe := strings.ToLower(way)
			c.Apply(t, podManifest(probe, podSpec("nodeName: edge,", "command: [sleep, '3600'],")))
			c.waitPod(t, probe)
			c.waitExec(t, "web", "precious", "cat /data/file")
			for _, child := range children {
				onlyProcess(t, edge, child)
			}
			if now := onlyProcess(t, edge, "workload")[0]; now != pid || c.waitPod(t, "web").Status.ContainerStatuses[0].RestartCount != 0 {
				t.Errorf("the pod was restarted: its process was %s and is %s", pid, now)
			}
			if again := agent.Log().Lines("Imported images"); len(again) > 0 {
				t.Errorf("unchanged archives were imported again: %v", again)
			}
		})
	}
	t.Run("killall leaves a running node and another directory's pods alone", func(t *testing.T) {
		edge.Postern(t, "killall").Fails(t, "still running", "stop it first")
		agent.Stop(t)
		other := filepath.Dir(edge.WriteFile(t, "other/format", "1\n"))
		if out := edge.Run(t, lab.Postern.Path(t), "killall", "--data-dir="+other).OK(t); !strings.Contains(out, "Nothing to stop") {
			t.Errorf("it says %q", out)
		}
		edge.Run(t, lab.Postern.Path(t), "killall", "--data-dir="+other+"-mistyped").Fails(t, "not a Postern data directory")
		waitGet(t, l.Hub, "http://"+edge.Address(8080), "web")
	})
	checkClean := func(t *testing.T) {
		t.Helper()
		for _, program := range append([]string{"workload", "sleep", "containerd-shim-runc-v2"}, children...) {
			if found := processes(t, edge, program); len(found) > 0 {
				t.Errorf("still running: %v", found)
			}
		}
		if left := networkState(t, edge); left != clean {
			t.Errorf("the host was left with\n%s\nand began with\n%s", left, clean)
		}
	}
	t.Run("killall removes pods, mounts, links and rules", func(t *testing.T) {
		if networkState(t, edge) == clean {
			t.Fatal("there is nothing to remove")
		}
		result := edge.Postern(t, "killall")
		if out := result.OK(t); !strings.Contains(out, "Pods stopped: 3.") || result.Stderr != "" {
			t.Errorf("it says %q", result.Output())
		}
		checkClean(t)
		edge.Postern(t, "killall").OK(t)
	})
	t.Run("the data is kept and the pods come back", func(t *testing.T) {
		agent.Args = slices.DeleteFunc(agent.Args, func(arg string) bool { return strings.HasPrefix(arg, "--token") })
		agent.Restart(t)
		c.waitExec(t, "web", "precious", "cat /data/file")
		waitGet(t, l.Hub, "http://"+edge.Address(8080), "web")
	})
	t.Run("killall works when containerd no longer starts", func(t *testing.T) {
		agent.Kill(t)
		edge.WriteFile(t, filepath.Join(edge.DataDir, "agent/etc/containerd.toml"), "damaged")
		if result := edge.Postern(t, "killall"); result.Err() != nil || !strings.Contains(result.Stderr, "containerd keeps failing") {
			t.Errorf("it says %q", result.Output())
		}
		checkClean(t)
	})
	t.Run("a purge leaves only what others stored", func(t *testing.T) {
		agent.Restart(t)
		waitGet(t, l.Hub, "http://"+edge.Address(8080), "web")
		agent.Stop(t)
		edge.Postern(t, "killall", "--purge", "--yes").OK(t)
		checkClean(t)
		// A file that shows up here is missing from the list in cmd/internal/purge.
		find := []string{"find", edge.DataDir, "/var/lib/kubelet/pods", "/var/log/pods", "/var/log/containers", "!", "-type", "d", "!", "-path", "*/agent/images/*"}
		if left := edge.Run(t, find...).OK(t); left != "" {
			t.Errorf("left are:\n%s", left)
		}
		edge.Run(t, "test", "-f", filepath.Join(edge.DataDir, "agent/images/cut-short.tar.gz")).OK(t)
	})
}

func TestOperatorsOwnRuntimeAndNetwork(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host := nodeHost(t, l, "server")
	host.Start(t, "containerd", "--config", host.WriteFile(t, "containerd.toml", `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
`))
	c := newCluster(t, l, host.StartServer(t, "--container-runtime-endpoint=unix:///run/containerd/containerd.sock",
		"--flannel-backend=none", "--disable-kube-proxy", "--kubelet-arg=no-such-flag=1"))

	t.Run("a child that keeps failing is reported with its output", func(t *testing.T) {
		c.WaitLog(t, "kubelet exited", "unknown flag: --no-such-flag")
		lab.Eventually(t, "status to name the cause", func() error {
			if out := host.Postern(t, "status").Output(); !strings.Contains(out, "no-such-flag") {
				return errors.New(out)
			}
			return nil
		})
	})
	t.Run("CoreDNS keeps an operator's edits, and goes when it is disabled", func(t *testing.T) {
		c.WaitKubectl(t, "image updated", "-n", "kube-system", "set", "image", "deployment/coredns", "coredns=lab.test/mirror/coredns:1")
		c.Kubectl(t, "-n", "kube-system", "delete", "service", "kube-dns").OK(t)
		c.Args = slices.DeleteFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, "--kubelet-arg") })
		c.Restart(t)
		c.WaitKubectl(t, "10.43.0.10", "-n", "kube-system", "get", "service", "kube-dns")
		c.WaitKubectl(t, "lab.test/mirror/coredns:1", "-n", "kube-system", "get", "deployment", "coredns", "-o=wide")
		c.Restart(t, "--disable=coredns,metrics-server")
		c.WaitKubectl(t, `"items": []`, "-n", "kube-system", "get", "deployments,services", "-o=json")
	})
	t.Run("pods run once the operator's CNI is there", func(t *testing.T) {
		c.waitNode(t, "server", func(node *corev1.Node) error {
			if conditions := fmt.Sprint(node.Status.Conditions); !strings.Contains(conditions, "NetworkPluginNotReady") {
				return errors.New(conditions)
			}
			return nil
		})
		host.WriteFile(t, "/etc/cni/net.d/20-own.conflist", `{"cniVersion": "0.4.0", "name": "own", "plugins": [
			{"type": "bridge", "bridge": "own0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.42.200.0/24"}}]}`)
		c.waitNode(t, "server", takesPods)
		c.Apply(t, podOn("server", "web"))
		if ip := c.waitPod(t, "web").Status.PodIP; !strings.HasPrefix(ip, "10.42.200.") {
			t.Errorf("the pod has the address %s", ip)
		}
		c.WaitKubectl(t, "web is up", "logs", "web")
		onlyProcess(t, host, "containerd")
		if state := networkState(t, host); strings.Contains(strings.ToLower(state), "postern-") || strings.Contains(state, "postern.vx") || strings.Contains(state, "KUBE-SERVICES") {
			t.Errorf("postern or kube-proxy touched the network:\n%s", state)
		}
	})
	t.Run("killall stops the pods and not the runtime", func(t *testing.T) {
		c.Stop(t)
		host.Postern(t, "killall").OK(t)
		if found := processes(t, host, "workload"); len(found) > 0 {
			t.Errorf("still running: %v", found)
		}
		onlyProcess(t, host, "containerd")
	})
}
