package config

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/postern-project/postern/host/internal/cmdline"
)

// kubeletFile is the part of a user's KubeletConfiguration that bears on Postern.
type kubeletFile struct {
	Port, Address            string
	ContainerRuntimeEndpoint string `yaml:"containerRuntimeEndpoint"`
	CgroupDriver             string `yaml:"cgroupDriver"`
	TLSCertFile              string `yaml:"tlsCertFile"`
	Authentication           struct {
		X509 struct {
			ClientCAFile string `yaml:"clientCAFile"`
		}
	}
}

// kubeletFileFlags returns what the files of kubelet-arg's config and config-dir say, as the flags that say the same.
// The kubelet reports a file that cannot be read.
func kubeletFileFlags(flags cmdline.Flags) cmdline.Flags {
	paths := []string{flags.Value("config")}
	if dir := flags.Value("config-dir"); dir != "" {
		paths, _ = filepath.Glob(filepath.Join(dir, "*.conf"))
	}
	found := cmdline.Flags{}
	for _, path := range paths {
		file, _ := cmdline.ReadConfig[kubeletFile](path)
		for name, value := range map[string]string{
			"port": file.Port, "address": file.Address, "container-runtime-endpoint": file.ContainerRuntimeEndpoint,
			"cgroup-driver": file.CgroupDriver, "tls-cert-file": file.TLSCertFile, "client-ca-file": file.Authentication.X509.ClientCAFile,
		} {
			if value != "" {
				found.Set(name, value)
			}
		}
	}
	return found
}

func (c *Config) kubeletSetting(name string) string {
	flags := cmdline.Parse(c.KubeletArg)
	return cmp.Or(flags.Value(name), kubeletFileFlags(flags).Value(name))
}

// KubeletCgroupDriver returns the driver that kubelet-arg asks for, by flag or by file, or "".
func (c *Config) KubeletCgroupDriver() string { return c.kubeletSetting("cgroup-driver") }

// KubeletClientCAFile returns the file of authorities that kubelet-arg has the kubelet trust, by flag or by file, or "".
func (c *Config) KubeletClientCAFile() string { return c.kubeletSetting("client-ca-file") }

func (c *Config) checkKubeletArgs(a argCheck) {
	files := kubeletFileFlags(a.flags)
	// The agent learns where to dial its kubelet from the flags alone.
	for name, harmless := range map[string]string{"port": "10250", "address": "0.0.0.0"} {
		if value := files.Value(name); value != "" && value != harmless && value != "::" && !a.flags.Has(name) {
			a.fault(a.key, "the kubelet's configuration file sets %s, where the tunnel would not find it; add %[1]s=%s to kubelet-arg", name, quote(value))
		}
	}
	for name, values := range files {
		if !a.flags.Has(name) {
			a.flags[name] = values
		}
	}
	a.only("hostname-override", "would not match the node's credentials; set node-name instead", c.NodeName)
	a.only("cloud-provider", "would have the kubelet overwrite the addresses that the servers write; remove it", "external")
	socket := strings.TrimPrefix(c.ContainerRuntimeEndpoint, "unix://")
	if given := strings.TrimPrefix(a.flags.Value("container-runtime-endpoint"), "unix://"); given != socket && given != "/run/postern/node/containerd.sock" {
		a.refuse("would leave Postern's pod network and images in another runtime; set the key container-runtime-endpoint instead", "container-runtime-endpoint")
	}
	if a.flags.Value("client-ca-file") == "" {
		a.refuse("is empty, so the kubelet would refuse the API server; name a file, or remove it", "client-ca-file")
	}
	a.warn("does not change the Node's addresses; set the key node-ip instead", "node-ip")
	a.warn(ownCredentials, "kubeconfig", "bootstrap-kubeconfig", "tls-cert-file", "tls-private-key-file")
	for _, name := range []string{"rotate-certificates", "rotate-server-certificates"} {
		if a.is(name, true) {
			a.warn("has the kubelet ask for certificates that nothing in Postern approves; Postern renews them without it", name)
		}
	}
}

// validateRuntime checks the keys that configure Postern's own containerd.
func (c *Config) validateRuntime(refuse refuser) {
	if c.ContainerRuntimeEndpoint == "" {
		if c.Snapshotter != "" && c.Snapshotter != "overlayfs" && c.Snapshotter != "native" {
			c.warnf("%s is ignored: Postern has only overlayfs and native; for %s, run your own containerd and set container-runtime-endpoint",
				c.given["snapshotter"].At.about("snapshotter"), quote(c.Snapshotter))
			c.Snapshotter = ""
		}
		return
	}
	const why = "cannot configure the runtime at container-runtime-endpoint; set it there, and remove this key"
	// Without these two, containers would be less confined than the operator believes.
	if c.SELinux {
		refuse("selinux", why)
	}
	if c.DefaultRuntime != "runc" {
		refuse("default-runtime", why)
	}
	for _, key := range []string{"snapshotter", "nonroot-devices"} {
		if c.IsSet(key) {
			c.warnf("%s %s", c.given[key].At.about(key), why)
		}
	}
}
