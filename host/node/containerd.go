//go:build linux

package node

import (
	"bytes"
	"encoding/json"
	"text/template"

	"github.com/postern-project/postern/host/process"
)

// containerdSettings is all that varies in containerd's configuration.
type containerdSettings struct {
	Root, State, Socket   string
	PauseImage            string
	Snapshotter           string
	CNIBinDir, CNIConfDir string
	// OwnNetwork keeps pods' network namespaces with our state. Other CNIs look for them in /var/run/netns.
	OwnNetwork    bool
	SystemdCgroup bool
	RestrictOOM   bool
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
stream_server_address = "127.0.0.1"
stream_server_port = "0"

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = {{quote .Snapshotter}}
default_runtime_name = "runc"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = {{.SystemdCgroup}}

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {{quote .CNIBinDir}}
conf_dir = {{quote .CNIConfDir}}

[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/certs.d"
`))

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
