//go:build linux

package node

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	goruntime "runtime"
	"sync"
	"text/template"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/process"
)

// containerdSettings is all that varies in containerd's configuration.
type containerdSettings struct {
	Root, State, Socket, NRISocket string
	Platform                       string
	PauseImage, HostsDir           string
	Snapshotter                    string
	CNIBinDir, CNIConfDir          string
	// OwnNetwork keeps pods' network namespaces with our state. Other CNIs look for them in /var/run/netns.
	OwnNetwork              bool
	SystemdCgroup           bool
	RestrictOOM             bool
	SELinux, NonrootDevices bool
	// Runtime is the default one, or zero for runc.
	Runtime ociRuntime
}

// Version 2 is the one format that containerd 1.6 to 2.x all read.
var containerdTemplate = template.Must(template.New("containerd").Funcs(template.FuncMap{"quote": tomlString}).Parse(
	`# Written by postern at each start. For other settings, run your own containerd and set container-runtime-endpoint.
version = 2
root = {{quote .Root}}
state = {{quote .State}}
disabled_plugins = ["io.containerd.internal.v1.opt"]

[grpc]
address = {{quote .Socket}}

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = {{quote .PauseImage}}
restrict_oom_score_adj = {{.RestrictOOM}}
netns_mounts_under_state_dir = {{.OwnNetwork}}
enable_unprivileged_ports = true
enable_unprivileged_icmp = true
enable_selinux = {{.SELinux}}
device_ownership_from_security_context = {{.NonrootDevices}}
stream_server_address = "127.0.0.1"
stream_server_port = "0"

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = {{quote .Snapshotter}}
default_runtime_name = {{quote (or .Runtime.Name "runc")}}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = {{.SystemdCgroup}}
{{with .Runtime}}{{if .Name}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{{quote .Name}}]
runtime_type = {{quote .Type}}
{{if .Program}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{{quote .Name}}.options]
BinaryName = {{quote .Program}}
SystemdCgroup = {{$.SystemdCgroup}}
{{end}}{{end}}{{end}}
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {{quote .CNIBinDir}}
conf_dir = {{quote .CNIConfDir}}

[plugins."io.containerd.grpc.v1.cri".registry]
config_path = {{quote .HostsDir}}

# At its default path, this socket would replace that of the machine's own containerd.
[plugins."io.containerd.nri.v1.nri"]
socket_path = {{quote .NRISocket}}
{{if ne .Snapshotter "overlayfs"}}
# From 2.1 this plugin pulls images, and by default it unpacks only for overlayfs.
[[plugins."io.containerd.transfer.v1.local".unpack_config]]
platform = {{quote .Platform}}
snapshotter = {{quote .Snapshotter}}
{{end}}`))

// tomlString relies on every JSON escape that Go writes being one in TOML too.
func tomlString(s string) (string, error) {
	text, err := json.Marshal(s)
	return string(text), err
}

func (s containerdSettings) render() ([]byte, error) {
	var text bytes.Buffer
	err := containerdTemplate.Execute(&text, s)
	return text.Bytes(), err
}

func containerdSpec(l layout) process.Spec {
	return process.Spec{Name: "containerd", Path: "containerd", Args: []string{"--config", l.containerdConfig()}}
}

// runContainerd reports false if ctx ends before it has started.
func (n *Node) runContainerd(ctx context.Context, work *sync.WaitGroup) bool {
	env, hostsDir := process.PrefixedProxy("CONTAINERD_", n.proxyExceptions()...), images.SystemHostsDir
	if n.images != nil && !n.step(ctx, "set up registry mirrors", func(ctx context.Context) (err error) {
		containerd := images.Containerd{Root: n.layout.containerdRoot(), Conn: n.runtime.conn, HostsDir: n.layout.hostsDir(), Env: env}
		hostsDir, err = n.images.Start(ctx, work, containerd, n.cluster.EmbeddedRegistry)
		return err
	}) {
		return false
	}
	return n.step(ctx, "start containerd", func(ctx context.Context) error { return n.startContainerd(ctx, hostsDir, env) })
}

func (n *Node) startContainerd(ctx context.Context, hostsDir string, env []string) error {
	settings := containerdSettings{
		Root: n.layout.containerdRoot(), State: n.layout.containerdState(), Socket: n.runtime.socket, NRISocket: n.layout.nriSocket(),
		PauseImage: pauseImage(n.cfg, n.cluster.SystemDefaultRegistry), HostsDir: hostsDir, Platform: "linux/" + goruntime.GOARCH,
		CNIBinDir: n.machine.cniBinDir, CNIConfDir: n.cniConfDir(), OwnNetwork: n.ownsNetwork(),
		SystemdCgroup: n.ownSystemdCgroup(), RestrictOOM: n.machine.restrictOOM,
		SELinux: n.cfg.SELinux, NonrootDevices: n.cfg.NonrootDevices, Runtime: n.machine.defaultRuntime,
	}
	if !n.ownsNetwork() {
		settings.CNIBinDir = cmp.Or(n.cfg.CNIBinDir, userCNIBinDir)
	}
	var err error
	if n.snapshotter, err = n.chooseSnapshotter(); err != nil {
		return err
	}
	settings.Snapshotter = n.snapshotter
	text, err := settings.render()
	if err == nil {
		err = atomicfile.Write(n.layout.containerdConfig(), text, 0o600)
	}
	if err != nil {
		return err
	}
	spec := containerdSpec(n.layout)
	spec.Env = env
	if _, err = n.start(spec); err == nil {
		n.checkVersions(ctx)
	}
	return err
}

// ownSystemdCgroup is the cgroup driver of our own containerd, which must be the kubelet's.
func (n *Node) ownSystemdCgroup() bool {
	if driver := n.cfg.KubeletCgroupDriver(); driver != "" {
		return driver == "systemd"
	}
	return hasSystemd()
}

func (n *Node) chooseSnapshotter() (string, error) {
	if n.cfg.Snapshotter != "" {
		return n.cfg.Snapshotter, nil
	}
	works, err := overlayWorks(n.layout.containerdRoot())
	if works || err != nil {
		return "overlayfs", err
	}
	n.log.Warn("The data directory cannot hold overlay mounts, so each container gets a full copy of its image", "dir", n.layout.containerdRoot())
	return "native", nil
}

// oldestContainerd is, for each Kubernetes release, the oldest series that containerd's makers test with it.
var oldestContainerd = map[uint]string{34: "1.6", 35: "1.7", 36: "2.2", 37: "2.3"}

var versionWord = regexp.MustCompile(`\sv?(\d+\.\d+)\.\d`)

// checkVersions only warns, since other pairs often work.
func (n *Node) checkVersions(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	containerd, _ := process.Output(ctx, nil, "containerd", "--version")
	kubelet, _ := process.Output(ctx, nil, n.machine.kubelet, "--version")
	if advice := versionAdvice(containerd, kubelet); advice != "" {
		n.log.Warn(advice)
	}
}

// versionAdvice takes what the two programs print for --version, and returns "" unless containerd is too old.
func versionAdvice(containerd, kubelet string) string {
	parse := func(text string) *version.Version {
		if match := versionWord.FindStringSubmatch(text); match != nil {
			v, _ := version.ParseGeneric(match[1])
			return v
		}
		return nil
	}
	have, kubernetes := parse(containerd), parse(kubelet)
	if have == nil || kubernetes == nil {
		return ""
	}
	oldest, known := oldestContainerd[kubernetes.Minor()]
	if !known || have.AtLeast(version.MustParseGeneric(oldest)) {
		return ""
	}
	return fmt.Sprintf("containerd %s is not tested with Kubernetes %s; install containerd %s or later", have, kubernetes, oldest)
}
