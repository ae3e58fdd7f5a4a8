//go:build linux

package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/textfile"
)

// userCNIBinDir is where other CNIs install their programs.
const userCNIBinDir = "/opt/cni/bin"

// cniBinDirs are the places of the CNI plugins in upstream's archive and in distributions' packages.
var cniBinDirs = []string{userCNIBinDir, "/usr/lib/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/local/libexec/cni", "/usr/lib64/cni"}

// A Machine is a host that has passed the preflight check.
type Machine struct {
	kubelet, kubeProxy string
	cniBinDir          string
	// runtimeSocket is empty unless the container runtime is the operator's own.
	runtimeSocket  string
	restrictOOM    bool
	defaultRuntime ociRuntime
}

// findings gathers all that is wrong, so that one try tells the operator everything.
type findings struct {
	problems []string
	absent   []string
	needs    []need
}

func (f *findings) add(format string, args ...any) {
	f.problems = append(f.problems, fmt.Sprintf(format, args...))
}

func (f *findings) require(n need, programs ...string) {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			f.absent, f.needs = append(f.absent, program), append(f.needs, n)
		}
	}
}

// Preflight checks that this machine can run pods, before anything starts.
func Preflight(cfg *config.Config, self nodeinfo.Description) (*Machine, error) {
	extendPath()
	var f findings
	m := &Machine{}
	if os.Geteuid() != 0 {
		instead := "disable-kubelet to run the tunnel alone"
		if cfg.Role == config.RoleServer {
			instead = "disable-agent for a server that runs no pods"
		}
		f.add("a node needs root: run it with sudo, or set %s", instead)
	} else {
		loadModules(context.Background())
		f.checkKernel()
		m.restrictOOM = !canLowerOOMScore()
	}
	if cfg.ProtectKernelDefaults {
		f.checkKernelSettings("/proc/sys")
	}
	f.checkSettings(cfg)
	if _, _, err := images.Check(cfg); err != nil {
		f.add("%v", err)
	}
	f.checkAddresses(cfg, self)
	f.findKubernetes(cfg, m)
	f.findRuntime(cfg, m)
	f.require(needMount, "mount")
	if !cfg.DisableKubeProxy || cfg.FlannelBackend != string(podnet.None) {
		f.require(needIPTables, "iptables", "iptables-restore", "iptables-save")
	}
	if len(f.absent) > 0 {
		osRelease, _ := os.ReadFile("/etc/os-release")
		f.add("missing %s; install them with: %s", strings.Join(f.absent, ", "), installCommand(string(osRelease), f.needs))
	}
	switch len(f.problems) {
	case 0:
		return m, nil
	case 1:
		return nil, errors.New(f.problems[0])
	}
	return nil, fmt.Errorf("this machine cannot run pods yet:\n  - %s", strings.Join(f.problems, "\n  - "))
}

func (f *findings) findKubernetes(cfg *config.Config, m *Machine) {
	var err error
	if m.kubelet, err = process.Find(cfg.KubeBinDir, "kubelet"); err != nil {
		f.add("%v", err)
	}
	if !cfg.DisableKubeProxy {
		if m.kubeProxy, err = process.Find(cfg.KubeBinDir, "kube-proxy"); err != nil {
			f.add("%v", err)
		}
	}
}

func (f *findings) findRuntime(cfg *config.Config, m *Machine) {
	if endpoint := cfg.ContainerRuntimeEndpoint; endpoint != "" {
		// It need not be listening yet: at boot it may start after us.
		if m.runtimeSocket = strings.TrimPrefix(endpoint, "unix://"); !filepath.IsAbs(m.runtimeSocket) {
			f.add("container-runtime-endpoint %.200q is not a socket's path: write it as unix:///run/containerd/containerd.sock", endpoint)
		}
		return
	}
	f.require(needContainerd, "containerd", "containerd-shim-runc-v2", "ctr")
	f.require(needRunc, "runc")
	var err error
	if m.defaultRuntime, err = findOCIRuntime(cfg.DefaultRuntime); err != nil {
		f.add("%v", err)
	}
	if cfg.CNIBinDir != "" {
		m.cniBinDir = cfg.CNIBinDir
		if lacks := missingPlugins(cfg.CNIBinDir); len(lacks) > 0 && cfg.FlannelBackend != string(podnet.None) {
			f.add("cni-bin-dir %s lacks the plugins %s: put them there, or unset the key to use your distribution's", cfg.CNIBinDir, strings.Join(lacks, ", "))
		}
		return
	}
	if i := slices.IndexFunc(cniBinDirs, func(dir string) bool { return len(missingPlugins(dir)) == 0 }); i >= 0 {
		m.cniBinDir = cniBinDirs[i]
	} else if cfg.FlannelBackend != string(podnet.None) {
		f.absent = append(f.absent, "the CNI plugins ("+strings.Join(podnet.Plugins, ", ")+")")
		f.needs = append(f.needs, needCNI)
	}
}

func missingPlugins(dir string) []string {
	return slices.DeleteFunc(slices.Clone(podnet.Plugins), func(name string) bool {
		_, err := exec.LookPath(filepath.Join(dir, name))
		return err == nil
	})
}

func (f *findings) checkKernel() {
	have := cgroupControllers("/sys/fs/cgroup")
	lacks := slices.DeleteFunc([]string{"cpu", "cpuset", "memory"}, func(name string) bool { return slices.Contains(have, name) })
	if len(lacks) > 0 {
		f.add("the cgroup controllers %s are off: add cgroup_enable=%s to the kernel's command line and reboot", strings.Join(lacks, ", "), strings.Join(lacks, " cgroup_enable="))
	}
}

// checkKernelSettings names those that the kubelet would otherwise write, and exits on if it may not.
func (f *findings) checkKernelSettings(root string) {
	wrong := slices.DeleteFunc([]string{
		"vm.overcommit_memory=1", "vm.panic_on_oom=0", "kernel.panic=10", "kernel.panic_on_oops=1",
		"kernel.keys.root_maxkeys=1000000", "kernel.keys.root_maxbytes=25000000",
	}, func(setting string) bool {
		name, want, _ := strings.Cut(setting, "=")
		have, err := os.ReadFile(filepath.Join(root, strings.ReplaceAll(name, ".", "/")))
		return err != nil || strings.TrimSpace(string(have)) == want
	})
	if len(wrong) > 0 {
		f.add("protect-kernel-defaults keeps the kubelet from setting %s: put them in a file in /etc/sysctl.d, and run sysctl --system", strings.Join(wrong, ", "))
	}
}

func (f *findings) checkSettings(cfg *config.Config) {
	for _, label := range cfg.NodeLabel {
		if key, _, _ := strings.Cut(label, "="); !kubeletMaySet(key) {
			f.add("node-label %s is one that a node may not give itself: remove it, and once the node has joined run: kubectl label node %s %s", key, cfg.NodeName, label)
		}
	}
	taints := map[[2]string]bool{}
	for _, text := range cfg.NodeTaint {
		t := parseTaint(text)
		if taints[[2]string{t.Key, t.Effect}] {
			f.add("node-taint has %s twice with the effect %s: keep one", t.Key, t.Effect)
		}
		taints[[2]string{t.Key, t.Effect}] = true
	}
	if cfg.ResolvConf != "" {
		if _, err := readResolverFile(cfg.ResolvConf); err != nil {
			f.add("resolv-conf: %v; name a resolver file, or unset the key to use the host's", err)
		}
	}
	flags := cmdline.Parse(cfg.KubeletArg)
	if file := flags.Value("config"); file != "" {
		if flags.Value("config-dir") != "" {
			f.add("kubelet-arg has both config and config-dir: move %s into that directory, with a name that ends in .conf", file)
		} else if _, err := textfile.Read(file, maxUserFileSize); err != nil {
			f.add("kubelet-arg config: %v; name a KubeletConfiguration file", err)
		}
	}
}

// kubeletMaySet follows the kubelet, which exits on any other label in Kubernetes' own namespaces.
func kubeletMaySet(key string) bool {
	namespace, _, found := strings.Cut(key, "/")
	within := func(domain string) bool { return namespace == domain || strings.HasSuffix(namespace, "."+domain) }
	if !found || !within("kubernetes.io") && !within("k8s.io") || within("kubelet.kubernetes.io") || within("node.kubernetes.io") {
		return true
	}
	return slices.Contains([]string{
		"kubernetes.io/hostname", "kubernetes.io/os", "kubernetes.io/arch",
		"topology.kubernetes.io/zone", "topology.kubernetes.io/region",
		"beta.kubernetes.io/os", "beta.kubernetes.io/arch", "beta.kubernetes.io/instance-type",
		"failure-domain.beta.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/region",
	}, key)
}

func (f *findings) checkAddresses(cfg *config.Config, self nodeinfo.Description) {
	addrs, _ := net.InterfaceAddrs()
	for _, ip := range self.InternalIPs {
		local := slices.ContainsFunc(addrs, func(a net.Addr) bool {
			prefix, err := netip.ParsePrefix(a.String())
			return err == nil && prefix.Addr() == ip
		})
		switch {
		case ip.IsLoopback():
			f.add("a kubelet cannot use the loopback address %s: give this machine a network address, or set node-ip to one", ip)
		case !local:
			f.add("node-ip %s is not an address of this machine: correct it, or move it to node-external-ip if it is a NAT's", ip)
		}
	}
	if address := agent.KubeletAddress(cfg); inUse(address) {
		f.add("the kubelet's port %d is in use: stop the other kubelet, or set disable-kubelet to keep it", address.Port())
	}
}

// inUse allows a moment for the kubelet of a postern that has just been killed.
func inUse(address netip.AddrPort) bool {
	listener, err := backoff.Retry(context.Background(), func() (*net.TCPListener, error) {
		return net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxTries(20))
	if err == nil {
		_ = listener.Close()
	}
	return errors.Is(err, syscall.EADDRINUSE)
}
