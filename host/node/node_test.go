//go:build linux

package node

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/postern-project/postern/host/datadir"
)

func write(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestPodsNeverGetALoopbackNameServer(t *testing.T) {
	const stub = "search lan\nnameserver 127.0.0.53\n"
	for name, c := range map[string]struct {
		host, upstream, want string
		guessed              bool
	}{
		"plain":              {host: "nameserver 192.0.2.1\n", want: "nameserver 192.0.2.1\n"},
		"a cloud's":          {host: "nameserver 169.254.0.2\n", want: "nameserver 169.254.0.2\n"},
		"a caching resolver": {host: stub, upstream: "nameserver 192.0.2.2\n", want: "nameserver 192.0.2.2\n"},
		"mixed, with CRLF":   {host: "nameserver ::1\r\nnameserver fe80::1%eth0\r\nnameserver 192.0.2.1", want: "nameserver 192.0.2.1\n"},
		"none":               {host: stub, want: "search lan\nnameserver 192.0.2.5\n", guessed: true},
	} {
		dir := t.TempDir()
		candidates := []string{write(t, dir+"/host", c.host), dir + "/absent", write(t, dir+"/upstream", c.upstream)}
		file, guessed, err := podResolver(candidates, dir+"/own", netip.MustParseAddr("192.0.2.5"))
		if got, _ := os.ReadFile(file); err != nil || string(got) != c.want || guessed != c.guessed {
			t.Errorf("%s: got %q, guessed %t, %v; want %q", name, got, guessed, err, c.want)
		}
	}
}

func FuzzResolverFile(f *testing.F) {
	f.Add("search a\r\nnameserver 127.0.0.1\nnameserver\nnameserver 192.0.2.1 # x")
	f.Fuzz(func(t *testing.T, text string) {
		kept, usable, _ := withoutLocalServers(text)
		if _, again, dropped := withoutLocalServers(kept); again != usable || dropped != 0 {
			t.Errorf("%q became %q", text, kept)
		}
	})
}

func TestControllersAreFoundInBothCgroupVersions(t *testing.T) {
	v1, v2 := t.TempDir(), t.TempDir()
	write(t, v1+"/cpu,cpuacct/tasks", "")
	write(t, v1+"/memory/tasks", "")
	write(t, v1+"/unified/cgroup.controllers", "")
	write(t, v2+"/cgroup.controllers", "cpu cpuacct memory\n")
	for _, root := range []string{v1, v2} {
		if got := cgroupControllers(root); !slices.Equal(got, []string{"cpu", "cpuacct", "memory"}) {
			t.Errorf("got %v", got)
		}
	}
}

func TestInstallCommandSuitsTheDistribution(t *testing.T) {
	for release, want := range map[string]string{
		"ID=linuxmint\nID_LIKE=\"ubuntu debian\"\n": "apt-get install -y containerd containernetworking-plugins",
		"VERSION_ID=3\nID='alpine'\r\n":             "apk add containerd containerd-ctr cni-plugins",
		"":                                          "apt-get install -y containerd containernetworking-plugins (or your system's equivalent)",
	} {
		if got := installCommand(release, []need{needCNI, needContainerd, needContainerd}); got != want {
			t.Errorf("%q: got %q", release, got)
		}
	}
}

func TestLabelsThatAKubeletMaySet(t *testing.T) {
	for key, want := range map[string]bool{
		"site": true, "kubernetes.io": true, "example.com/site": true, "notkubernetes.io/a": true,
		"topology.kubernetes.io/zone": true, "a.node.kubernetes.io/b": true,
		"node-role.kubernetes.io/edge": false, "node-restriction.kubernetes.io/site": false, "k8s.io/a": false,
	} {
		if kubeletMaySet(key) != want {
			t.Errorf("%s: want %t", key, want)
		}
	}
}

func TestArchivesAreKnownByContent(t *testing.T) {
	const content = "what a tar file would hold"
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = io.WriteString(w, content)
	_ = w.Close()
	for name, data := range map[string][]byte{"plain": []byte(content), "gzip": zipped.Bytes(), "zstd": zstd.EncodeTo(nil, []byte(content))} {
		r, err := decompress(bytes.NewReader(data))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if got, err := io.ReadAll(r); err != nil || string(got) != content {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
		_ = r.Close()
	}
}

func TestAnyPathStaysOneStringInContainerdsConfiguration(t *testing.T) {
	text, err := containerdSettings{Root: "/srv/a \"b\"\\\nstate = 1"}.render()
	if want := `root = "/srv/a \"b\"\\\nstate = 1"` + "\n"; err != nil || !strings.Contains(string(text), want) {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestRunDirectoryFollowsTheDataDirectory(t *testing.T) {
	dir := t.TempDir()
	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(dir, link); err != nil {
		t.Fatal(err)
	}
	run := func(path string) string { return newLayout(datadir.Dir(path)).run }
	if run(link) != run(dir) || run(dir) == run(t.TempDir()) {
		t.Errorf("the directory has %s, and a link to it %s", run(dir), run(link))
	}
}
