package controlplane

import (
	"log/slog"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http/httpproxy"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/pki"
)

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// configured has all that the flags are made of, and cannot start anything.
func configured(t *testing.T, dir string, args ...string) (*ControlPlane, error) {
	t.Helper()
	cfg, err := config.Parse(config.RoleServer, append(args, "--data-dir="+dir, "--node-ip=192.0.2.10")...)
	ca := func(name string) *pki.CA {
		return &pki.CA{CertFile: write(t, filepath.Join(dir, name+".crt"), "the "+name+" CA\n"), KeyFile: name + ".key"}
	}
	leaf := &pki.Leaf{CertFile: "leaf.crt", KeyFile: "leaf.key"}
	return &ControlPlane{
		cfg: cfg, dir: datadir.Dir(dir), log: slog.New(slog.DiscardHandler),
		ports:       Ports{Advertised: netip.MustParseAddr("192.0.2.10"), API: 6443, Supervisor: 6443, Inner: netip.MustParseAddrPort("127.0.0.1:26443")},
		authorities: &pki.Authorities{Server: ca("server"), Client: ca("client"), RequestHeader: ca("header"), NodeServing: ca("node"), ServiceKeyFile: "service.key"},
		certs:       &certificates{serving: leaf, kubeletClient: leaf, frontProxy: leaf},
	}, err
}

func apiFlags(c *ControlPlane) (cmdline.Flags, error) {
	return c.apiServerFlags(datastore.Access{Endpoints: []string{"https://etcd.test:2379"}})
}

func mustAPIFlags(t *testing.T, args ...string) (*ControlPlane, cmdline.Flags) {
	t.Helper()
	for i := range args {
		args[i] = "--kube-apiserver-arg=" + args[i]
	}
	c, err := configured(t, t.TempDir(), args...)
	if err != nil {
		t.Fatal(err)
	}
	flags, err := apiFlags(c)
	if err != nil {
		t.Fatal(err)
	}
	return c, flags
}

// A new flag of ours fails here until it is merged, checked in package config, or listed as the user's to change.
func TestNoFlagOfOursIsUndoneQuietly(t *testing.T) {
	free := []string{
		"allow-privileged", "anonymous-auth", "external-hostname", "flex-volume-plugin-dir", "kubelet-preferred-address-types", "profiling",
		"service-account-issuer", "service-account-signing-key-file", "service-node-port-range", "shutdown-watch-termination-grace-period",
	}
	for key, build := range map[string]func(*ControlPlane) (cmdline.Flags, error){
		"kube-apiserver-arg":          apiFlags,
		"kube-controller-manager-arg": func(c *ControlPlane) (cmdline.Flags, error) { return c.managerFlags("kubeconfig") },
		"kube-scheduler-arg":          func(c *ControlPlane) (cmdline.Flags, error) { return c.schedulerFlags("kubeconfig") },
	} {
		dir := t.TempDir()
		theirs := write(t, filepath.Join(dir, "theirs"), "the user's")
		c, _ := configured(t, dir)
		ours, err := build(c)
		if err != nil || len(ours) == 0 {
			t.Fatal(ours, err)
		}
		for name := range ours {
			if slices.Contains(free, name) || strings.HasPrefix(name, "cluster-signing-") || name == "bind-address" && key != "kube-apiserver-arg" {
				continue
			}
			value := theirs
			if ours.Value(name) == "true" {
				value = "false"
			}
			c, err := configured(t, dir, "--"+key+"="+name+"="+value)
			if err != nil && strings.Contains(err.Error(), key+": "+name) || err == nil && strings.Contains(strings.Join(c.cfg.Warnings, ""), name) {
				continue
			}
			flags, err := build(c)
			bundle, _ := os.ReadFile(flags.Value(name))
			ourCA, _ := os.ReadFile(ours.Value(name))
			bundled := len(ourCA) > 0 && string(bundle) == string(ourCA)+"\nthe user's"
			listed := slices.Equal(flags.List(name), append([]string{value}, ours.List(name)...))
			if err != nil || !bundled && !listed {
				t.Errorf("%s %s: ours is %q, and with the user's it is %q (%v)", key, name, ours[name], flags[name], err)
			}
		}
	}
}

func TestOnlyTheAuthenticationFileItselfAllowsAnonymousCallers(t *testing.T) {
	for text, want := range map[string]string{"jwt: []": "false", "anonymous: {enabled: true, conditions: [{path: /livez}]}": ""} {
		_, flags := mustAPIFlags(t, "authentication-config="+write(t, filepath.Join(t.TempDir(), "a.yaml"), text))
		if got := flags.Value("anonymous-auth"); got != want {
			t.Errorf("with %s, anonymous-auth is %q", text, got)
		}
	}
}

func TestDiscoveryNamesThePublicPort(t *testing.T) {
	for arg, want := range map[string]string{
		"v=1": "192.0.2.10:6443", "external-hostname=api.test": "api.test:6443",
		"external-hostname=2001:db8::1": "[2001:db8::1]:6443", "external-hostname=api.test:443": "api.test:443",
	} {
		if _, flags := mustAPIFlags(t, arg); flags.Value("external-hostname") != want {
			t.Errorf("%s: got %q", arg, flags["external-hostname"])
		}
	}
}

func TestOnlyAnIssuerDrawsTheAPIServerToTheProxy(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://proxy.test:3128")
	t.Setenv("NO_PROXY", "near.test")
	for args, want := range map[string]string{
		"v=1":                               "",
		"oidc-issuer-url=https://near.test": "",
		"oidc-issuer-url=https://far.test":  "far.test shop-7",
		"oidc-issuer-url=https://far.test kubelet-preferred-address-types=Hostname": "",
	} {
		c, flags := mustAPIFlags(t, strings.Fields(args)...)
		proxyFor := (&httpproxy.Config{HTTPSProxy: "proxy.test", NoProxy: strings.Join(c.proxyExceptions(apiServer, flags), ",")}).ProxyFunc()
		proxied := slices.DeleteFunc([]string{"far.test", "shop-7", "192.168.1.5:10250", "[fd00::5]:10250", "hook.ns.svc", "etcd.test:2379"}, func(host string) bool {
			proxy, _ := proxyFor(&url.URL{Scheme: "https", Host: host})
			return proxy == nil
		})
		if got := strings.Join(proxied, " "); got != want {
			t.Errorf("%s: the proxy gets %q, want %q", args, got, want)
		}
	}
}
