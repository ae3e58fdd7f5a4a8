package config

import (
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

// host is one machine's files, variables and flags. Its default file is config.yaml.
type host struct {
	files map[string]string
	env   []string
	args  []string
	role  Role
}

func write(t *testing.T, name, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func (h host) load(t *testing.T) (*Config, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	for name, text := range h.files {
		write(t, name, text)
	}
	if h.role == "" {
		h.role = RoleServer
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	AddFlags(flags, h.role)
	if err := flags.Parse(h.args); err != nil {
		return nil, err
	}
	return newSource(flags, h.env, "config.yaml").load(h.role)
}

func (h host) mustLoad(t *testing.T) *Config {
	t.Helper()
	cfg, err := h.load(t)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func file(text string) host { return host{files: map[string]string{"config.yaml": text}} }

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, want %#v", got, want)
	}
}

func TestDefaults(t *testing.T) {
	cfg := host{args: []string{"-d", "/data", "--service-cidr", "10.96.0.0/12,fd00:43::/112"}}.mustLoad(t)
	equal(t, cfg.EgressSelectorMode, ModeAgent)
	equal(t, cfg.SupervisorPort, 6443)
	equal(t, cfg.EgressSocket, "/data/server/egress.sock")
	equal(t, cfg.EtcdSnapshotDir, "/data/server/db/snapshots")
	equal(t, cfg.WriteKubeconfigMode, fs.FileMode(0o600))
	equal(t, cfg.CertificateLifetime, 365*24*time.Hour)
	equal(t, cfg.ClusterDNS, []netip.Addr{netip.MustParseAddr("10.96.0.10"), netip.MustParseAddr("fd00:43::a")})
	equal(t, cfg.IsSet("cluster-dns"), false)

	attached := file("kubeconfig: in-cluster").mustLoad(t)
	equal(t, attached.Kubeconfig, InCluster)
	equal(t, attached.EgressSelectorMode, ModeCluster)
	equal(t, attached.SupervisorPort, 9345)
}

func TestEachLayerOverridesThoseBelow(t *testing.T) {
	h := file("node-name: main")
	equal(t, h.mustLoad(t).NodeName, "main")
	h.files["config.yaml.d/10.yml"] = "node-name: first"
	equal(t, h.mustLoad(t).NodeName, "first")
	h.files["config.yaml.d/20.yaml"] = "node-name: second"
	h.files["config.yaml.d/30.yaml.bak"] = "node-name: backup"
	h.files["config.yaml.d/.40.yaml"] = "{"
	h.env = []string{"POSTERN_NODE_NAME="}
	equal(t, h.mustLoad(t).NodeName, "second")
	h.env = []string{"POSTERN_NODE_NAME=variable"}
	equal(t, h.mustLoad(t).NodeName, "variable")
	h.args = []string{"--node-name=flag"}
	cfg := h.mustLoad(t)
	equal(t, cfg.NodeName, "flag")
	equal(t, cfg.FromFlag("node-name"), true)
	equal(t, cfg.Files(), []string{"config.yaml", "config.yaml.d/10.yml", "config.yaml.d/20.yaml"})
}

func TestPlusAppendsAndAPlainKeyReplaces(t *testing.T) {
	h := file("node-label: a=1\ntls-san: [one, two]\ndebug: true\ncluster-domain: example.test")
	h.files["config.yaml.d/1.yaml"] = "node-label+: [b=2]\ntls-san: three\nnode-taint+: x:NoSchedule\ndebug: false"
	h.files["config.yaml.d/2.yaml"] = "node-label+: c=3\ncluster-domain:"
	cfg := h.mustLoad(t)
	equal(t, cfg.NodeLabel, []string{"a=1", "b=2", "c=3"})
	equal(t, cfg.TLSSAN, []string{"three"})
	equal(t, cfg.NodeTaint, []string{"x:NoSchedule"})
	equal(t, cfg.Debug, false)
	equal(t, cfg.ClusterDomain, "cluster.local")
	h.args = []string{"--node-label", "d=4", "--node-label", "e=5"}
	equal(t, h.mustLoad(t).NodeLabel, []string{"d=4", "e=5"})
}

func TestFileModeIsAlwaysOctal(t *testing.T) {
	for _, text := range []string{"644", `"0644"`, "0644", "'644'", "0o644"} {
		equal(t, file("write-kubeconfig-mode: "+text).mustLoad(t).WriteKubeconfigMode, fs.FileMode(0o644))
	}
}

func TestValuesArriveAsTyped(t *testing.T) {
	const arg = "eviction-hard=memory.available<5%,nodefs.available<10%"
	for _, h := range []host{
		file("kubelet-arg: " + arg),
		file("kubelet-arg:\n- " + arg),
		file("kubelet-arg: |\n  " + arg + "\n"),
		{args: []string{"--kubelet-arg", arg}},
		{env: []string{"POSTERN_KUBELET_ARG=" + arg}},
		{env: []string{`POSTERN_KUBELET_ARG=["` + arg + `"]`}},
	} {
		equal(t, h.mustLoad(t).KubeletArg, []string{arg})
	}
	for _, secret := range []string{"0012345", "1e3", "0x1F", "1_000", "12345678901234567890123", "1.50", "true", "2024-01-02", "a#b", "a,b=c"} {
		equal(t, file("token: "+secret).mustLoad(t).Token, secret)
	}
}

func TestAddressListsMayBeCommaJoined(t *testing.T) {
	want := []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}
	for _, text := range []string{"192.0.2.1,2001:db8::1", "192.0.2.1, 2001:db8::1,", `[192.0.2.1, "2001:db8::1"]`} {
		equal(t, file("node-ip: "+text).mustLoad(t).NodeIP, want)
	}
}

func TestServerBecomesAURLWithAPort(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1":                  "https://192.0.2.1:6443",
		"2001:db8::1":                "https://[2001:db8::1]:6443",
		"lb.example.test:9345":       "https://lb.example.test:9345",
		"HTTPS://LB.example.test/":   "https://lb.example.test:443",
		"https://[2001:db8::1]:6443": "https://[2001:db8::1]:6443",
	} {
		equal(t, host{args: []string{"--server", text}}.mustLoad(t).Server, want)
	}
}

func TestDropInsNeedNoMainFile(t *testing.T) {
	for _, role := range []Role{RoleServer, RoleAgent, RoleClient} {
		files := map[string]string{"config.yaml.d/a.yaml": "data-dir: /a\nserver: s", "other.yaml.d/b.yaml": "data-dir: /b\nserver: s"}
		equal(t, host{files: files, role: role}.mustLoad(t).DataDir, "/a")
		equal(t, host{files: files, role: role, args: []string{"-c", "other.yaml"}}.mustLoad(t).DataDir, "/b")
		equal(t, host{files: files, role: role, env: []string{"POSTERN_CONFIG=other.yaml"}}.mustLoad(t).DataDir, "/b")
		if _, err := (host{files: files, role: role, args: []string{"-c", "absent.yaml"}}).load(t); err == nil || !strings.Contains(err.Error(), "absent.yaml does not exist") {
			t.Errorf("%s with a missing --config: %v", role, err)
		}
	}
}

func TestFilesAsPeopleSaveThemReadAlike(t *testing.T) {
	const clean = "token: abc\ndebug: true\nnode-label:\n  - a=1\n  - b=2\n"
	utf16 := "\xff\xfe" + strings.Join(strings.Split(strings.ReplaceAll(clean, "\n", "\r\n"), ""), "\x00") + "\x00"
	want := file(clean).mustLoad(t).EffectiveArgs()
	for name, text := range map[string]string{
		"byte order mark": "\ufeff" + clean,
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(clean, "\n", "\r"),
		"UTF-16":          utf16,
		"comments":        "# top\n" + strings.ReplaceAll(clean, "\n", "  # why\n\n"),
		"markers":         "---\n" + clean + "...\n",
		"documents":       "---\n---\n" + strings.Replace(clean, "debug", "---\ndebug", 1) + "---\n",
		"indented":        "    " + strings.ReplaceAll(clean, "\n", "\n    "),
		"quoted":          `"token": 'abc'` + "\ndebug: \"Yes\"\nnode-label: ['a=1', \"b=2\"]",
		"JSON":            "{\n\t\"token\": \"abc\",\n\t\"debug\": true,\n\t\"node-label\": [\"a=1\", \"b=2\"]\n}",
		"merge key":       "<<: {token: abc, debug: false}\ndebug: on\nnode-label: a=1,b=2",
	} {
		t.Run(name, func(t *testing.T) {
			cfg := file(text).mustLoad(t)
			equal(t, cfg.Token, "abc")
			equal(t, cfg.Debug, true)
			equal(t, cfg.NodeLabel, []string{"a=1", "b=2"})
			equal(t, len(cfg.EffectiveArgs()), len(want))
		})
	}
	for _, text := range []string{"", "\n\n", "---\n", "# nothing\n", "\ufeff", "{}"} {
		equal(t, file(text).mustLoad(t).EffectiveArgs(), []string{"server"})
	}
}

func TestTokenFile(t *testing.T) {
	for _, text := range []string{"abc", "abc\n", "abc\r\n\r\n", "\ufeffabc \n", "  abc", `"abc" ` + "\r\n", "'abc'", "# lab\nabc\n", "\xff\xfea\x00b\x00c\x00\r\x00\n\x00"} {
		equal(t, host{files: map[string]string{"t": text}, args: []string{"--token-file=t"}}.mustLoad(t).Token, "abc")
	}
	files := map[string]string{"t": "from-file", "config.yaml": "token-file: t"}
	equal(t, host{files: files, args: []string{"-t", "from-flag"}}.mustLoad(t).Token, "from-flag")
	equal(t, host{files: files, args: []string{"--agent-token-file=t"}}.mustLoad(t).AgentToken, "from-file")
	equal(t, host{files: map[string]string{"config.yaml": "token-file: absent"}, role: RoleClient}.mustLoad(t).Token, "")
}

func TestPoliciesMergeByOption(t *testing.T) {
	h := file("policies:\n  no.ssh: &base\n    mode: monitor\n    timeout: 20ms\n    settings: {ports: [22, 0644], on: True, why: ~}\n  other:\n    <<: *base\n    settings:\n  bare:\n")
	h.files["config.yaml.d/a.yaml"] = "policies:\n  no.ssh:\n    mode: enforce\n    memory-limit: 16Mi\n"
	equal(t, h.mustLoad(t).Policies, map[string]Policy{
		"no.ssh": {Mode: PolicyEnforce, OnFailure: FailDeny, Timeout: 20 * time.Millisecond, MemoryLimit: 16 << 20, Settings: []byte(`{"on":true,"ports":[22,"0644"],"why":null}`), Existing: ExistingKeep},
		"other":  {Mode: PolicyMonitor, OnFailure: FailDeny, Timeout: 20 * time.Millisecond, MemoryLimit: 64 << 20, Existing: ExistingKeep},
		"bare":   DefaultPolicy(),
	})
}

func TestKeysWithoutEffectGetOneWarningEach(t *testing.T) {
	for want, h := range map[string]host{
		"config.yaml:1: prefer-bundled-bin is ignored":   file("prefer-bundled-bin: true"),
		"config.yaml:1: rootless is ignored":             file("rootless: false"),
		"did you mean coredns?":                          file("disable: [codedns, traefik, shop-app]"),
		"--disable-helm-controller is ignored":           {args: []string{"--disable-helm-controller"}},
		"did you mean POSTERN_TOKEN?":                    {env: []string{"POSTERN_TOKN=x"}},
		"config.yaml:1: token is empty":                  file("token: #abc"),
		"agent-token is the same as token":               file("token: a\nagent-token: a"),
		"until etcd-s3 is true":                          file("etcd-s3-bucket: b"),
		"config.yaml:2: tls-san is ignored: only a serv": {files: file("server: s\ntls-san: a").files, role: RoleAgent},
	} {
		if got := h.mustLoad(t).Warnings; len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want one warning with %q", got, want)
		}
	}
}

func TestAServiceNamedPosternSetsNoKey(t *testing.T) {
	cfg := host{env: []string{
		"POSTERN_SERVICE_HOST=10.43.0.5", "POSTERN_SERVICE_PORT_HTTPS=443", "POSTERN_PORT_443_TCP_ADDR=10.43.0.5",
		"POSTERN_SUPERVISOR_PORT=tcp://10.43.0.5:9345", "POSTERN_SERVICE_CIDR=10.96.0.0/16",
	}}.mustLoad(t)
	equal(t, cfg.Warnings, nil)
	equal(t, cfg.EffectiveEnv(), map[string]string{"POSTERN_SERVICE_CIDR": "10.96.0.0/16"})
}

func TestEffectiveArgsRepeatAListsFlag(t *testing.T) {
	h := file("node-external-dns: a.test,b.test\ndebug: true\nprefer-bundled-bin: true")
	h.args = []string{"-t", "x"}
	equal(t, h.mustLoad(t).EffectiveArgs(), []string{"server", "--debug", "true", "--token", Redacted, "--node-external-dns", "a.test", "--node-external-dns", "b.test"})
}

func TestSecretsAreHiddenHoweverTheyAreSpelled(t *testing.T) {
	const secret = "hunter2-hunter2"
	hosts := []host{
		{args: []string{"-t" + secret}},
		{args: []string{"--kube-apiserver-arg", "oidc-client-secret=" + secret}},
		{args: []string{"--etcd-arg", "initial-cluster-token=" + secret}},
		{args: []string{"--kubelet-arg", "proxy=https://me:" + secret + "@example.test"}},
		{args: []string{"--token", secret, "--kubelet-arg", "note=" + secret}},
		{env: []string{`POSTERN_KUBELET_ARG=["a=b", "password=` + secret + `"]`}},
	}
	for _, k := range keys {
		if text := "https://" + secret; k.secret {
			hosts = append(hosts, file(k.name+": "+text), host{args: []string{"--" + k.name + "=" + text}}, host{env: []string{variableName(k.name) + "=" + text}})
		}
	}
	for _, h := range hosts {
		cfg := h.mustLoad(t)
		shown := slices.Concat(cfg.EffectiveArgs(), cfg.Warnings)
		for _, text := range cfg.EffectiveEnv() {
			shown = append(shown, text)
		}
		if all := strings.Join(shown, " "); strings.Contains(all, secret) || !strings.Contains(all, Redacted) {
			t.Errorf("%+v shows %s", h, all)
		}
	}
}

func TestReloadChangesOnlyModeAndPolicies(t *testing.T) {
	live := NewLive(file("egress-selector-mode: pod\nnode-name: before").mustLoad(t))
	var seen []Mode
	live.OnChange(func(c *Config) { seen = append(seen, c.EgressSelectorMode) })

	write(t, "config.yaml", "egress-selector-mode: sideways")
	if _, err := live.Reload(); err == nil {
		t.Error("a bad file was reloaded")
	}
	equal(t, live.Current().EgressSelectorMode, ModePod)

	write(t, "config.yaml", "egress-selector-mode: cluster\nnode-name: after\npolicies: {a: {mode: monitor}}")
	needRestart, err := live.Reload()
	equal(t, err, nil)
	equal(t, needRestart, []string{"node-name"})
	equal(t, seen, []Mode{ModeCluster})
	equal(t, live.Current().NodeName, "before")
	equal(t, live.Current().Policies["a"].Mode, PolicyMonitor)
}
