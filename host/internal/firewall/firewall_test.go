package firewall

import (
	"net/netip"
	"strings"
	"testing"
)

var (
	pods  = []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}
	needs = Needs{Forward: pods, Internal: pods, Ports: []Port{
		{Number: 6443, Protocol: TCP, Use: "api"}, {Number: 8472, Protocol: UDP, Use: "vxlan"}, {Number: 51820, Protocol: UDP, Use: "wg", Optional: true},
	}}
)

const ufwHead = `Status: active
Logging: on (low)
Default: deny (incoming), allow (outgoing), deny (routed)
New profiles: skip

To                         Action      From
--                         ------      ----
`

func checkVerdict(t *testing.T, input string, v verdict, blocked string) {
	t.Helper()
	text, _, _ := strings.Cut(v.detail, ";")
	if _, got, _ := strings.Cut(text, " blocks "); got != blocked || v.blocked != (blocked != "") {
		t.Errorf("with\n%s\ngot %+v, want it to block %q", input, v, blocked)
	}
}

func TestUFW(t *testing.T) {
	const both = "6443/tcp (api), 8472/udp (vxlan)"
	for rules, blocked := range map[string]string{
		"22/tcp (OpenSSH)           ALLOW IN    Anywhere":                                                  both,
		"Anywhere                   ALLOW IN    10.42.0.0/16":                                              both,
		"Anywhere on postern0       ALLOW IN    Anywhere":                                                  both,
		"6443/udp                   ALLOW IN    Anywhere":                                                  both,
		"6443/tcp                   ALLOW OUT   Anywhere                   (out)":                          both,
		"Anywhere                   ALLOW IN    192.0.2.0/24":                                              "",
		"192.0.2.5                  ALLOW IN    Anywhere":                                                  "",
		"192.0.2.5 6443/tcp on eth0 LIMIT IN    Anywhere                   # api":                          "8472/udp (vxlan)",
		"53,8000:9000/udp (v6)      ALLOW IN    Anywhere (v6)":                                             "6443/tcp (api)",
		"8472                       DENY IN     Anywhere\nAnywhere                   ALLOW IN    Anywhere": "8472/udp (vxlan)",
	} {
		u, active := parseUFW(ufwHead + rules + "\n")
		if !active {
			t.Fatal("not active")
		}
		checkVerdict(t, rules, judge("ufw", u, needs), blocked)
	}
	u, _ := parseUFW("Status: active\nDefault: allow (incoming), allow (outgoing), reject (routed)\n")
	checkVerdict(t, "reject", judge("ufw", u, needs), "the pods' traffic in 10.42.0.0/16")
	if _, active := parseUFW("Status: inactive\n"); active {
		t.Error("an inactive ufw counts")
	}
}

func zoneText(name string, lines ...string) string {
	return name + "\n  " + strings.Join(lines, "\n  ") + "\n\n"
}

func TestFirewalld(t *testing.T) {
	const all = "6443/tcp (api), 8472/udp (vxlan), the pods' traffic in 10.42.0.0/16"
	trustPods := zoneText("trusted (active)", "target: ACCEPT", "sources: 10.42.0.0/16 10.42.7.0/24")
	public := func(lines ...string) string {
		return zoneText("public (default, active)", append([]string{"target: default"}, lines...)...)
	}
	for zones, blocked := range map[string]string{
		public("services: ssh") + zoneText("docker (active)", "target: ACCEPT", "interfaces: docker0") + zoneText("trusted", "target: ACCEPT"): all,
		public("ports: 6443/tcp 8472/udp") + zoneText("work (active)", "interfaces: eth0"):                                                     all,
		public("services: kube-apiserver") + trustPods:                                                                                         "8472/udp (vxlan)",
		public("ports: 6443/tcp 8000-9000/udp") + trustPods:                                                                                    "",
		public() + zoneText("trusted (active)", "target: ACCEPT", "sources: 10.0.0.0/8"):                                                       "",
		public("rich rules: \n\t"+`rule family="ipv4" source address="192.0.2.0/24" port port="8472" protocol="udp" accept`) + trustPods:       "6443/tcp (api)",
	} {
		f, ok := parseFirewalld(zones, "public", "eth0")
		if !ok {
			t.Fatal("no zone applies in", zones)
		}
		checkVerdict(t, zones, judge("firewalld", f, needs), blocked)
	}
	f, _ := parseFirewalld(public("ports: 6443/tcp"), "public", "eth0")
	const want = "run: firewall-cmd --permanent --zone=public --add-port=8472/udp && firewall-cmd --permanent --zone=trusted --add-source=10.42.0.0/16" +
		" && firewall-cmd --reload; closed but optional: 51820/udp (wg)"
	if got := judge("firewalld", f, needs).detail; !strings.HasSuffix(got, want) {
		t.Errorf("got %s", got)
	}
}

func FuzzOutput(f *testing.F) {
	f.Add(ufwHead + "80,1:2/tcp ALLOW IN Anywhere\n")
	f.Add(zoneText("public", "ports: 1-2/tcp", `rule port port="1" protocol="tcp" accept`))
	f.Fuzz(func(t *testing.T, text string) {
		u, _ := parseUFW(text)
		zones, _ := parseFirewalld(text, "public", "eth0")
		for _, r := range []rules{u, zones} {
			if v := judge("it", r, Needs{Ports: needs.Ports[2:]}); v.blocked {
				t.Errorf("an optional port is a fault: %s", v.detail)
			}
		}
	})
}
