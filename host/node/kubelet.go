//go:build linux

package node

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/process"
)

// kubeletConfig is the part of KubeletConfiguration that we set. The format's
// own defaults refuse anonymous requests, have the API server authorize the
// others, and keep the read-only port shut.
type kubeletConfig struct {
	APIVersion     string `json:"apiVersion"`
	Kind           string `json:"kind"`
	Address        string `json:"address,omitempty"`
	Authentication struct {
		X509 struct {
			ClientCAFile string `json:"clientCAFile"`
		} `json:"x509"`
	} `json:"authentication"`
	TLSCertFile              string            `json:"tlsCertFile"`
	TLSPrivateKeyFile        string            `json:"tlsPrivateKeyFile"`
	ContainerRuntimeEndpoint string            `json:"containerRuntimeEndpoint"`
	CgroupDriver             string            `json:"cgroupDriver"`
	ClusterDNS               []netip.Addr      `json:"clusterDNS"`
	ClusterDomain            string            `json:"clusterDomain"`
	ResolvConf               string            `json:"resolvConf"`
	StaticPodPath            string            `json:"staticPodPath"`
	RegisterWithTaints       []taint           `json:"registerWithTaints,omitempty"`
	EvictionHard             map[string]string `json:"evictionHard"`
	FailCgroupV1             bool              `json:"failCgroupV1"`
	FailSwapOn               bool              `json:"failSwapOn"`
	SerializeImagePulls      bool              `json:"serializeImagePulls"`
}

type taint struct {
	Key    string `json:"key"`
	Value  string `json:"value,omitempty"`
	Effect string `json:"effect"`
}

// parseTaint reads key[=value]:Effect, which the configuration has already checked.
func parseTaint(text string) taint {
	pair, effect, _ := strings.Cut(text, ":")
	key, value, _ := strings.Cut(pair, "=")
	return taint{Key: key, Value: value, Effect: effect}
}

// kubeletBind is the address that bind-address gives the kubelet, or empty for all.
// A server dials its own kubelet at the node's address, so there no other will do.
func kubeletBind(cfg *config.Config, self nodeinfo.Description) string {
	if bind := cfg.BindAddress; bind.IsValid() && (cfg.Role != config.RoleServer || bind == self.InternalIPs[0]) {
		return bind.String()
	}
	return ""
}

func (n *Node) writeKubeletConfig(systemdCgroup bool) error {
	cluster, files := n.cluster, n.agent.Files()
	c := kubeletConfig{
		APIVersion: "kubelet.config.k8s.io/v1beta1", Kind: "KubeletConfiguration",
		Address:     kubeletBind(n.cfg, n.self),
		TLSCertFile: files.KubeletCert, TLSPrivateKeyFile: files.KubeletKey,
		ContainerRuntimeEndpoint: "unix://" + n.runtime.socket,
		CgroupDriver:             "cgroupfs",
		ClusterDNS:               cluster.ClusterDNS, ClusterDomain: cluster.ClusterDomain,
		ResolvConf:    n.cfg.ResolvConf,
		StaticPodPath: n.layout.data.Path("agent", "pod-manifests"),
		// The stock 10% and 15% would evict pods from a large disk with tens of gigabytes free.
		EvictionHard: map[string]string{"memory.available": "100Mi", "nodefs.available": "5%", "imagefs.available": "5%", "nodefs.inodesFree": "5%"},
	}
	c.Authentication.X509.ClientCAFile = files.ClientCA
	if systemdCgroup {
		c.CgroupDriver = "systemd"
	}
	for _, text := range n.cfg.NodeTaint {
		c.RegisterWithTaints = append(c.RegisterWithTaints, parseTaint(text))
	}
	if c.ResolvConf == "" {
		file, guessed, err := podResolver(resolverFiles, n.layout.etc("resolv.conf"), n.self.InternalIPs[0])
		if err != nil {
			return err
		}
		if c.ResolvConf = file; guessed {
			n.log.Warn("This machine has no name server that a pod can reach, so pods will ask its own address for outside names; set resolv-conf to change that")
		}
	}
	if err := os.MkdirAll(c.StaticPodPath, 0o700); err != nil {
		return err
	}
	text, err := json.MarshalIndent(c, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(n.layout.etc("kubelet.json"), text, 0o600)
}

func (n *Node) kubeletSpec() (process.Spec, error) {
	ours := map[string]string{
		"config":            n.layout.etc("kubelet.json"),
		"kubeconfig":        n.agent.Files().KubeletKubeconfig,
		"hostname-override": n.self.Name,
		"node-ip":           nodeinfo.JoinIPs(n.self.InternalIPs),
		"root-dir":          kubeletRoot,
		// Only so does the kubelet keep the external addresses that a server writes.
		"cloud-provider": "external",
	}
	var labels []string
	for _, label := range n.cfg.NodeLabel {
		key, value, _ := strings.Cut(label, "=")
		labels = append(labels, key+"="+value)
	}
	if len(labels) > 0 {
		ours["node-labels"] = strings.Join(labels, ",")
	}
	users := n.cfg.KubeletArg
	if file := process.Value(process.Args(nil, users), "config"); file != "" {
		// In the place of ours it would drop the certificates, so it becomes a drop-in above ours.
		dir := n.layout.etc("kubelet.d")
		text, err := os.ReadFile(file)
		if err == nil {
			err = atomicfile.Write(filepath.Join(dir, "kubelet-arg.conf"), text, 0o600)
		}
		if err != nil {
			return process.Spec{}, err
		}
		users = append(slices.DeleteFunc(slices.Clone(users), func(arg string) bool {
			return process.Value(process.Args(nil, []string{arg}), "config") != ""
		}), "config-dir="+dir)
	}
	return process.Spec{Name: "kubelet", Path: n.machine.kubelet, Args: process.Args(ours, users), Env: n.noProxy()}, nil
}

func (n *Node) kubeProxySpec() process.Spec {
	ours := map[string]string{
		"kubeconfig":        n.agent.Files().KubeProxyKubeconfig,
		"hostname-override": n.self.Name,
		"bind-address":      n.self.InternalIPs[0].String(),
		"cluster-cidr":      nodeinfo.JoinCIDRs(n.cluster.ClusterCIDR),
		"proxy-mode":        "iptables",
		// The machine's conntrack settings are the operator's, and read-only in a container.
		"conntrack-max-per-core":            "0",
		"conntrack-tcp-timeout-established": "0s",
		"conntrack-tcp-timeout-close-wait":  "0s",
	}
	return process.Spec{Name: "kube-proxy", Path: n.machine.kubeProxy, Args: process.Args(ours, n.cfg.KubeProxyArg), Env: n.noProxy()}
}

// noProxy keeps the cluster's own addresses out of a proxy that the children inherit.
func (n *Node) noProxy() []string {
	c := n.cluster
	return process.NoProxy(nodeinfo.JoinCIDRs(slices.Concat(c.ClusterCIDR, c.ServiceCIDR)), ".svc", "."+c.ClusterDomain)
}
