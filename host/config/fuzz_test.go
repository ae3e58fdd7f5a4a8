package config

import (
	"encoding/json"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/knadh/koanf/v2"

	"github.com/postern-project/postern/host/textfile"
)

func FuzzFile(f *testing.F) {
	f.Add("token: 1e3\nnode-ip: [192.0.2.1]\nkubelet-arg+: a=b,c\negress-allow: 10.0.0.0/8:1,2-3")
	f.Add("policies:\n  a: &x\n    settings: {a: [1, true, ~]}\n  b: {<<: *x, memory-limit: 1Mi}")
	f.Add("etcd-snapshot-schedule-cron: TZ=UTC 0 * * * *\nserver: '[::1]:1'\ncluster-cidr: ','")
	f.Fuzz(func(t *testing.T, raw string) {
		text, err := textfile.Decode([]byte(raw))
		if err != nil {
			return
		}
		layer, err := parseFile(new(textfile.YAMLParser), "f", text)
		c := &Config{Role: RoleServer, given: map[string]setting{}}
		if merged := koanf.New("/"); err == nil && overlay(merged, layer) == nil {
			err = c.decode(merged.Raw())
		}
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Fatalf("the error names no file: %v", err)
			}
			return
		}
		if c.fillDefaults() == nil {
			c.validate()
		}
		for name, policy := range c.Policies {
			if policy.Settings != nil && !json.Valid(policy.Settings) {
				t.Fatalf("%s has the settings %s", name, policy.Settings)
			}
		}
		if args := strings.Join(c.EffectiveArgs(), " "); strings.ContainsFunc(args, unicode.IsControl) {
			t.Fatalf("a control character got through: %q", args)
		}
	})
}

func FuzzAllowRule(f *testing.F) {
	for _, seed := range []string{"192.0.2.0/24", "192.0.2.1:443,8000-8100", "[2001:db8::1]:22", "2001:db8::/32:1-2", "[::]/0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rule, err := ParseAllowRule(text)
		if err != nil {
			return
		}
		again, err := ParseAllowRule(rule.String())
		equal(t, err, nil)
		equal(t, again, rule)
	})
}

func FuzzTokenFile(f *testing.F) {
	f.Add("# note\n 'abc' \n")
	f.Fuzz(func(t *testing.T, text string) {
		if secret, err := parseTokenFile(text); err == nil && (secret == "" || strings.Contains(secret, "\n") || !strings.Contains(text, secret)) {
			t.Fatalf("read %q", secret)
		}
	})
}

func TestAllowRulesCoverOnlyTheirNetworkAndPorts(t *testing.T) {
	rules := file("egress-allow: 192.0.2.0/24:443,8000-8100, 2001:db8::1").mustLoad(t).EgressAllow
	for dest, want := range map[string]bool{
		"192.0.2.9:443": true, "192.0.2.9:8100": true, "[::ffff:192.0.2.9]:8000": true, "[2001:db8::1]:1": true,
		"192.0.2.9:444": false, "192.0.2.9:8101": false, "192.0.3.9:443": false, "[2001:db8::2]:1": false,
	} {
		if got := slices.ContainsFunc(rules, func(r AllowRule) bool { return r.Allows(netip.MustParseAddrPort(dest)) }); got != want {
			t.Errorf("%s: allowed is %v", dest, got)
		}
	}
}

func TestAListIsItsLastReplacementAndWhatWasAppendedSince(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		merged := koanf.New("/")
		var want []string
		for range 1 + random.IntN(6) {
			name, texts := "tls-san+", make([]string, random.IntN(3))
			for i := range texts {
				texts[i] = string(rune('a' + random.IntN(26)))
			}
			if random.IntN(3) == 0 {
				name, want = "tls-san", nil
			}
			want = append(want, texts...)
			equal(t, overlay(merged, tree{name: newSetting(origin{}, texts...)}), nil)
		}
		c := &Config{Role: RoleServer, given: map[string]setting{}}
		equal(t, c.decode(merged.Raw()), nil)
		equal(t, c.TLSSAN, want)
	}
}
