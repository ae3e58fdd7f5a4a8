package cases

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
)

const everyField = `
settings: {b: 1, a: [x]}
cases:
  - request:
      host: 10.43.0.9
      asked-port: "443"
      ip: "::ffff:10.42.1.7"
      port: 8443
      kind: Pod
      in-cluster-cidr: true
      cidr-node: {name: a, local: true}
      node: {name: b, labels: {version: 1.10}, connected: true, takes-pod-traffic: true, responsive: true, silent: true}
      pod: {namespace: c, name: d, labels: {e: true}, service-account: f, host-network: true, services: [l]}
      service: {namespace: g, name: h, labels: {i: j}, port-name: k}
      server-is-node: true
      mode: cluster
      caller: controlplane
      shared-address: true
      can-relay: true
      time: 2030-01-31T09:00:00Z
    expect: {action: tunnel, node: b, fallback: true, reason: why, limit: {count: 3, per: 1m, key: m}}
`

func TestEveryFieldIsRead(t *testing.T) {
	all, err := parse("c.yaml", []byte(everyField))
	if err != nil {
		t.Fatal(err)
	}
	label := func(key, value string) sdk.Labels { return sdk.NewLabels(map[string]string{key: value}) }
	want := sdk.Request{
		Host: "10.43.0.9", AskedPort: 443, IP: netip.MustParseAddr("10.42.1.7"), Port: 8443, Kind: sdk.KindPod, InClusterCIDR: true,
		CIDRNode:     sdk.Node{Name: "a", Local: true},
		Node:         sdk.Node{Name: "b", Labels: label("version", "1.10"), Connected: true, TakesPodTraffic: true, Responsive: true, Silent: true},
		Pod:          sdk.Pod{Namespace: "c", Name: "d", Labels: label("e", "true"), ServiceAccount: "f", HostNetwork: true, Services: sdk.NewNames("l")},
		Service:      sdk.Service{Namespace: "g", Name: "h", Labels: label("i", "j"), PortName: "k"},
		ServerIsNode: true, Mode: sdk.ModeCluster, Time: time.Date(2030, 1, 31, 9, 0, 0, 0, time.UTC),
		Caller: sdk.CallerControlPlane, SharedAddress: true, CanRelay: true,
	}
	if c := all[0]; c.Request != want || c.Want != sdk.Tunnel("b", "why").OrDirect().AtMost(3, time.Minute, "m") || string(c.Settings) != `{"a":["x"],"b":1}` {
		t.Errorf("got %+v", c)
	}
}

var mistakes = map[string]string{
	"":                     "c.yaml holds no cases",
	"cases: []":            "c.yaml holds no cases",
	"- name: a":            "c.yaml:1: expected the key cases",
	"cases: {a: b}":        "c.yaml:1: expected a list",
	"cases:\n- expect: {}": "c.yaml:2: the case has no request",
	"settings: 7":          "c.yaml:1: settings: expected key: value pairs",

	"cases:\n- request: {ip: 192.0.2.7, port: 22}":                                    `c.yaml:2: expect.action: "" is not one of pass, direct`,
	"cases:\n- request: {ip: 192.0.2.7, port: 22}\n  expect: deny":                    "c.yaml:3: expected key: value pairs, such as {action: deny}",
	"cases:\n- request:\n    pod:\n      lables:\n        a: b":                       `c.yaml:4: unknown key "lables"; the keys here are namespace`,
	"cases:\n- request: {ip: 192.0.2.7, port: 70000}":                                 "c.yaml:2: expected a port",
	"cases:\n- {request: {ip: web, port: 1}, expect: {action: deny}}":                 "is not an IP address",
	"cases:\n- {request: {host: 'web:1', port: 1}, expect: {action: deny}}":           "give the port under port",
	"cases:\n- {request: {host: a, port: 1, pod: {name: a}}, expect: {action: deny}}": "needs a kind",
	"cases:\n- {expect: {action: deny, refusal: a}}":                                  "expects nothing else",
	"cases:\n  - name:\u00a0a\n    request: {}":                                       "c.yaml:2: holds a no-break space",
	"cases:\n- {request: {host: a, port: 1}, expect: {rank: 0}}":                      "a request with a ranking expects a rank",
	"cases:\n- {request: {host: a, port: 1}, expect: {limit: {per: 60}}}":             "expected a period",
	"cases:\n- &a {request: *a}":                                                      "c.yaml:2:",
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range mistakes {
		if _, err := parse("c.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestOnlyAMatchingAnswerPasses(t *testing.T) {
	all, err := parse("c.yaml", []byte(`
cases:
  - {name: pass, request: &r {ip: 192.0.2.7, port: 22}, expect: {action: tunnel, node: a, reason: good}}
  - {name: fail, request: *r, expect: {action: tunnel, node: b}}
  - {name: fail, request: *r, expect: {action: tunnel, node: a, fallback: true}}
  - {name: fail, request: *r, expect: {action: tunnel, node: a, reason: bad}}
  - {name: fail, request: *r, expect: {action: pass}}
  - {name: fail, expect: {refusal: settings}}
  - {name: pass, settings: {a: 1}, expect: {refusal: takes no settings}}
  - {name: fail, settings: {a: 1}, expect: {refusal: refuses}}
  - {name: fail, settings: {a: 1}, request: *r, expect: {action: pass}}
`))
	if err != nil {
		t.Fatal(err)
	}
	options := sandbox.Options{Timeout: time.Minute, MemoryLimit: 1 << 20, Log: slog.New(slog.DiscardHandler)}
	results, err := Run(t.Context(), wasmtest.Answering(sdk.Tunnel("a", "a good reason")).Binary(), options, all)
	if err != nil || len(results) != len(all) {
		t.Fatal(results, err)
	}
	for _, r := range results {
		if r.Passed != (r.Name == "pass") {
			t.Errorf("%+v", r)
		}
	}
	if results, _ = Run(t.Context(), wasmtest.Module{Decide: wasmtest.Unreachable}.Binary(), options, all[4:5]); results[0].Passed {
		t.Error("a crash counts as a pass")
	}
}

func FuzzParse(f *testing.F) {
	f.Add(everyField)
	for text := range mistakes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		all, err := parse("c.yaml", []byte(text))
		if err != nil && !strings.HasPrefix(err.Error(), "c.yaml") || err == nil && len(all) == 0 {
			t.Errorf("got %d cases and %v", len(all), err)
		}
	})
}
