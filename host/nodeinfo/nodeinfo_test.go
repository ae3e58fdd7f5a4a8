package nodeinfo

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/config"
)

func describe(t *testing.T, args ...string) (Description, error) {
	t.Helper()
	cfg, err := config.Parse(config.RoleAgent, append([]string{"--server=https://192.0.2.10:6443", "--token=hush", "--node-name=edge"}, args...)...)
	if err != nil {
		t.Fatal(err)
	}
	return Describe(cfg)
}

func TestDescriptionFollowsTheConfiguration(t *testing.T) {
	d, err := describe(t, "--node-ip=192.0.2.5,2001:db8::5", "--node-external-ip=192.0.2.5", "--node-external-dns=B.example.com.,a.example.com,b.example.com")
	if err != nil {
		t.Fatal(err)
	}
	if got := JoinIPs(d.IPs()); got != "192.0.2.5,2001:db8::5" {
		t.Errorf("IPs are %s", got)
	}
	if got := d.Names(); !slices.Equal(got, []string{"edge", "b.example.com", "a.example.com"}) {
		t.Errorf("names are %v", got)
	}
	a := d.NodeAnnotations()
	if a[AnnotationEnv] != "{}" || a[AnnotationInternalDNS] != "" || a[AnnotationExternalDNS] != "b.example.com,a.example.com" ||
		!strings.Contains(a[AnnotationArgs], `"--token","********"`) || len(a[AnnotationConfigHash]) != 56 {
		t.Errorf("annotations are %v", a)
	}
}

func TestAnAddressIsFoundWithoutNodeIP(t *testing.T) {
	if d, err := describe(t); err != nil || len(d.InternalIPs) == 0 {
		t.Errorf("got %v, %v", d.InternalIPs, err)
	}
}

func TestOversizedArgumentsAreRefusedAtTheNode(t *testing.T) {
	if _, err := describe(t, slices.Repeat([]string{"--kubelet-arg=v=" + strings.Repeat("1", MaxAnnotationBytes/2)}, 2)...); err == nil || !strings.Contains(err.Error(), "shorten") {
		t.Errorf("got %v", err)
	}
}

func TestValidateNamesTheKey(t *testing.T) {
	ips := func(text string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(text)} }
	for want, spoil := range map[string]func(*Description){
		"node-name":                      func(d *Description) { d.Name = "a/b" },
		"node-ip is empty":               func(d *Description) { d.InternalIPs = nil },
		`node-ip "169.254.1.1"`:          func(d *Description) { d.InternalIPs = ips("169.254.1.1") },
		`node-external-ip "0.0.0.0"`:     func(d *Description) { d.ExternalIPs = ips("0.0.0.0") },
		"node-external-ip has 17":        func(d *Description) { d.ExternalIPs = slices.Repeat(ips("192.0.2.9"), MaxAddresses+1) },
		`node-external-dns "*.example"`:  func(d *Description) { d.ExternalDNS = []string{"*.example"} },
		"not a name: move it to node-ip": func(d *Description) { d.InternalDNS = []string{"192.0.2.9"} },
		"annotations take": func(d *Description) {
			d.Annotations = map[string]string{"a": strings.Repeat("x", 3*MaxAnnotationBytes)}
		},
	} {
		d := Description{Name: "edge", InternalIPs: ips("192.0.2.5")}
		spoil(&d)
		if err := d.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// FuzzDescription plays a node that sends what it likes.
func FuzzDescription(f *testing.F) {
	f.Add(`{"name":"a","internalIPs":["192.0.2.5"],"annotations":{"k3s.io/node-args":"[]","k3s.io/node-env":"{}"}}`)
	f.Add(`{"name":"a","tunnelOnly":true,"annotations":{"k3s.io/hostname":"b","k3s.io/node-args":"not json","other":"x"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		var d Description
		if json.Unmarshal([]byte(text), &d) != nil || d.Validate() != nil {
			return
		}
		a := d.NodeAnnotations()
		if len(a) != 8 || a[AnnotationHostname] != d.Name || a[AnnotationArgs] != "" && !json.Valid([]byte(a[AnnotationArgs])) {
			t.Errorf("annotations are %v", a)
		}
	})
}

func TestAnUnusableInterfaceIsNamed(t *testing.T) {
	for name, want := range map[string]string{"nosuch0": `no interface "nosuch0"`, "lo": "lo has no address"} {
		if _, err := describe(t, "--flannel-iface="+name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v", err)
		}
	}
}
