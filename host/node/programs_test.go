//go:build linux

package node

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
)

var self = nodeinfo.Description{Name: "edge", InternalIPs: []netip.Addr{netip.MustParseAddr("192.0.2.5")}}

func agentConfig(t *testing.T, args ...string) *config.Config {
	t.Helper()
	cfg, err := config.Parse(config.RoleAgent, append(args, "--server=192.0.2.10", "--token=secret", "--node-name=edge", "--data-dir="+t.TempDir())...)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func TestKubeletKeepsOurSettingsBesideTheUsers(t *testing.T) {
	dir := t.TempDir()
	file := write(t, dir+"/kubelet.yaml", "cgroupDriver: systemd\nauthentication: {x509: {clientCAFile: "+write(t, dir+"/theirs.crt", "theirs")+"}}")
	cfg := agentConfig(t, "--node-label=site=a", "--node-taint=a=1:NoSchedule,b:NoExecute",
		"--kubelet-arg=node-labels=rack=7", "--kubelet-arg=register-with-taints=a=2:NoSchedule", "--kubelet-arg=config="+file)
	l := newLayout(datadir.Dir(dir))
	flags, err := kubeletFlags(cfg, self, agent.Files{ClientCA: write(t, dir+"/ours.crt", "ours")}, l)
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"node-labels": "site=a,rack=7", "register-with-taints": "a=2:NoSchedule,b:NoExecute", "config": l.etc("kubelet.json")} {
		if got := strings.Join(flags[name], " "); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
	if trusted, _ := os.ReadFile(flags.Value("client-ca-file")); string(trusted) != "ours\ntheirs" {
		t.Errorf("it trusts %q", trusted)
	}
	if !(&Node{cfg: cfg}).ownSystemdCgroup() {
		t.Error("containerd would not have the kubelet's cgroup driver")
	}
}

func TestContainerdUnpacksForTheSnapshotterInUse(t *testing.T) {
	for snapshotter, want := range map[string]bool{"overlayfs": false, "native": true} {
		text, err := containerdSettings{Snapshotter: snapshotter, Platform: "linux/arm64"}.render()
		if err != nil || strings.Contains(string(text), "unpack_config]]\nplatform = \"linux/arm64\"\nsnapshotter = \""+snapshotter) != want {
			t.Errorf("got %s, %v", text, err)
		}
	}
}

func TestAnOldContainerdIsNamed(t *testing.T) {
	const debian = "containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u3\n"
	for _, c := range [][3]string{
		{debian, "Kubernetes v1.34.3\n", ""},
		{debian, "Kubernetes v1.37.2\n", "containerd 1.6 is not tested with Kubernetes 1.37; install containerd 2.3 or later"},
		{"containerd github.com/containerd/containerd/v2 v2.10.0 abc", "Kubernetes v1.37.2", ""},
		{"", "Kubernetes v1.37.2", ""},
	} {
		if got := versionAdvice(c[0], c[1]); got != c[2] {
			t.Errorf("%q: got %q", c[:2], got)
		}
	}
}

func TestAFaultOfTheDiskDoesNotChangeTheSnapshotter(t *testing.T) {
	if _, err := overlayWorks(write(t, filepath.Join(t.TempDir(), "a file"), "")); err == nil {
		t.Error("a directory that cannot be made passed for one without overlays")
	}
}

func TestALateNameServerReachesPods(t *testing.T) {
	dir := t.TempDir()
	done := make(chan error)
	go func() { done <- awaitNameServer(t.Context(), []string{dir + "/host"}, dir+"/own") }()
	if err := os.Rename(write(t, dir+"/new", "nameserver 127.0.0.1\nnameserver 192.0.2.1\n"), dir+"/host"); err != nil {
		t.Fatal(err)
	}
	if err := <-done; err != nil {
		t.Fatal(err)
	}
	if got, _ := os.ReadFile(dir + "/own"); string(got) != "nameserver 192.0.2.1\n" {
		t.Errorf("got %q", got)
	}
}

func TestUnitsOutliveTheirPodsWhenMemoryRunsOut(t *testing.T) {
	for _, role := range []string{"server", "agent"} {
		if unit, err := os.ReadFile("../../configs/systemd/postern-" + role + ".service"); !strings.Contains(string(unit), "\nOOMScoreAdjust=-999\n") {
			t.Errorf("the %s's unit: %v", role, err)
		}
	}
}

func TestWrongKernelSettingsAreListed(t *testing.T) {
	root := t.TempDir()
	write(t, root+"/vm/overcommit_memory", "0\n")
	write(t, root+"/kernel/panic", "10\n")
	var f findings
	if f.checkKernelSettings(root); len(f.problems) != 1 || !strings.Contains(f.problems[0], "setting vm.overcommit_memory=1:") {
		t.Errorf("got %q", f.problems)
	}
}

func TestARuntimeIsFoundByItsProgramOrItsShim(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	for _, program := range []string{"crun", "containerd-shim-runsc-v1"} {
		if err := os.Chmod(write(t, dir+"/"+program, ""), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for name, want := range map[string]ociRuntime{
		"crun": {"crun", "io.containerd.runc.v2", dir + "/crun"}, "runsc": {"runsc", "io.containerd.runsc.v1", ""}, "nvidia": {}, "kata": {},
	} {
		if got, err := findOCIRuntime(name); got != want || (err != nil) != (want.Name == "") {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}
