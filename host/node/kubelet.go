//go:build linux

package node

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/textfile"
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
	ProtectKernelDefaults    bool              `json:"protectKernelDefaults"`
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

// collidesWith reports whether a Node can have only one of the two.
func (t taint) collidesWith(other taint) bool { return t.Key == other.Key && t.Effect == other.Effect }

// kubeletBind is the address that bind-address gives the kubelet, or empty for all.
// A server dials its own kubelet at the node's address, so there no other will do.
func kubeletBind(cfg *config.Config, self nodeinfo.Description) string {
	if bind := cfg.BindAddress; bind.IsValid() && (cfg.Role != config.RoleServer || bind == self.InternalIPs[0]) {
		return bind.String()
	}
	return ""
}

func (n *Node) writeKubeletConfig(systemdCgroup bool, resolvConf string) error {
	cluster, files := n.cluster, n.agent.Files()
	c := kubeletConfig{
		APIVersion: "kubelet.config.k8s.io/v1beta1", Kind: "KubeletConfiguration",
		Address:     kubeletBind(n.cfg, n.self),
		TLSCertFile: files.KubeletCert, TLSPrivateKeyFile: files.KubeletKey,
		ContainerRuntimeEndpoint: "unix://" + n.runtime.socket,
		CgroupDriver:             "cgroupfs",
		ClusterDNS:               cluster.ClusterDNS, ClusterDomain: cluster.ClusterDomain,
		ResolvConf:            resolvConf,
		ProtectKernelDefaults: n.cfg.ProtectKernelDefaults,
		StaticPodPath:         n.layout.data.Path("agent", "pod-manifests"),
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
	if err := os.MkdirAll(c.StaticPodPath, 0o700); err != nil {
		return err
	}
	text, err := json.MarshalIndent(c, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(n.layout.etc("kubelet.json"), text, 0o600)
}

// hasCredentialProviders is false if a path is missing, since the kubelet would then not start.
func hasCredentialProviders(cfg *config.Config) bool {
	return exists(cfg.ImageCredentialProviderBinDir) && exists(cfg.ImageCredentialProviderConfig)
}

// kubeletFlags keeps what Postern needs in each flag that can hold the user's value beside ours.
// Package config has refused the flags that cannot.
func kubeletFlags(cfg *config.Config, self nodeinfo.Description, files agent.Files, l layout) (cmdline.Flags, error) {
	ours := map[string]string{
		"kubeconfig":        files.KubeletKubeconfig,
		"hostname-override": self.Name,
		"node-ip":           nodeinfo.JoinIPs(self.InternalIPs),
		"root-dir":          kubeletRoot,
		// Only so does the kubelet keep the external addresses that a server writes.
		"cloud-provider": "external",
	}
	if hasCredentialProviders(cfg) {
		ours["image-credential-provider-bin-dir"] = cfg.ImageCredentialProviderBinDir
		ours["image-credential-provider-config"] = cfg.ImageCredentialProviderConfig
	}
	flags := cmdline.Merge(ours, cfg.KubeletArg)
	var labels []string
	for _, label := range cfg.NodeLabel {
		key, value, _ := strings.Cut(label, "=")
		labels = append(labels, key+"="+value)
	}
	if len(labels) > 0 {
		flags.Set("node-labels", strings.Join(append(labels, flags.List("node-labels")...), ","))
	}
	// The flag would replace the taints in the configuration file.
	if theirs := flags.List("register-with-taints"); len(theirs) > 0 {
		for _, text := range cfg.NodeTaint {
			if !slices.ContainsFunc(theirs, func(other string) bool { return parseTaint(text).collidesWith(parseTaint(other)) }) {
				flags.Include("register-with-taints", text)
			}
		}
	}
	if file := flags.Value("config"); file != "" {
		// In the place of ours it would drop the certificates, so it becomes a drop-in above ours.
		flags.Set("config-dir", l.etc("kubelet.d"))
		text, err := textfile.Read(file, maxUserFileSize)
		if err == nil {
			err = atomicfile.Write(filepath.Join(l.etc("kubelet.d"), "kubelet-arg.conf"), text, 0o600)
		}
		if err != nil {
			return nil, fmt.Errorf("config: %w", err)
		}
	}
	flags.Set("config", l.etc("kubelet.json"))
	if file := cfg.KubeletClientCAFile(); file != "" {
		flags.Set("client-ca-file", file)
	}
	return flags, flags.IncludeCA("client-ca-file", files.ClientCA, l.etc("kubelet-client-ca.crt"))
}

func kubeProxyFlags(cfg *config.Config, self nodeinfo.Description, cluster join.Cluster, files agent.Files, l layout) (cmdline.Flags, error) {
	flags := cmdline.Merge(map[string]string{
		"kubeconfig":        files.KubeProxyKubeconfig,
		"hostname-override": self.Name,
		"bind-address":      self.InternalIPs[0].String(),
		"cluster-cidr":      nodeinfo.JoinCIDRs(cluster.ClusterCIDR),
		"proxy-mode":        "iptables",
		// The machine's conntrack settings are the operator's, and read-only in a container.
		"conntrack-max-per-core":            "0",
		"conntrack-tcp-timeout-established": "0s",
		"conntrack-tcp-timeout-close-wait":  "0s",
	}, cfg.KubeProxyArg)
	return flags, flags.CompleteConfig(map[string]json.RawMessage{
		"clientConnection.kubeconfig":     cmdline.Quote(flags.Value("kubeconfig")),
		"bindAddress":                     cmdline.Quote(flags.Value("bind-address")),
		"clusterCIDR":                     cmdline.Quote(flags.Value("cluster-cidr")),
		"conntrack.maxPerCore":            json.RawMessage(flags.Value("conntrack-max-per-core")),
		"conntrack.tcpEstablishedTimeout": cmdline.Quote(flags.Value("conntrack-tcp-timeout-established")),
		"conntrack.tcpCloseWaitTimeout":   cmdline.Quote(flags.Value("conntrack-tcp-timeout-close-wait")),
	}, l.etc("kube-proxy.json"))
}
