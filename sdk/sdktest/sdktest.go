// Package sdktest runs a policy under plain go test, with no WASM and no cluster.
// `postern policy test` runs the compiled module, within the host's limits.
package sdktest

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/sdk"
)

// Policy is the policy that the package under test registered.
type Policy struct {
	t       testing.TB
	decide  sdk.Policy
	rankers map[sdk.Ranking]sdk.Ranker
}

// Load makes the policy from settings, a JSON object or "". It fails the test
// if they are refused.
func Load(t testing.TB, settingsJSON string) Policy {
	t.Helper()
	decide, err := sdk.Configure([]byte(settingsJSON))
	if err != nil {
		t.Fatalf("the policy refuses its settings: %v", err)
	}
	return Policy{t, decide, map[sdk.Ranking]sdk.Ranker{
		sdk.RankingEndpoints: sdk.RegisteredRanker(sdk.RankingEndpoints),
		sdk.RankingOwners:    sdk.RegisteredRanker(sdk.RankingOwners),
	}}
}

// Refuses fails the test unless the policy refuses the settings with a message
// that contains want.
func Refuses(t testing.TB, settingsJSON, want string) {
	t.Helper()
	if _, err := sdk.Configure([]byte(settingsJSON)); err == nil {
		t.Errorf("the policy takes the settings %s; want a refusal with %q", settingsJSON, want)
	} else if !strings.Contains(err.Error(), want) {
		t.Errorf("the policy refuses with %q; want %q in that", err, want)
	}
}

// Decide asks the policy. The request goes through the ABI's encoding, so the
// policy sees what it would see in the host.
func (p Policy) Decide(r *sdk.Request) sdk.Decision {
	p.t.Helper()
	return p.decide(p.encoded(r))
}

// Rank returns the rank that the module gives one candidate. It fails the test
// if the module has no ranker of that kind.
func (p Policy) Rank(of sdk.Ranking, r *sdk.Request) int32 {
	p.t.Helper()
	if p.rankers[of] == nil {
		p.t.Fatalf("the policy does not rank %s; call sdk.RegisterRanker", of)
	}
	seen := p.encoded(r)
	seen.Ranking = of
	return p.rankers[of](seen)
}

func (p Policy) encoded(r *sdk.Request) *sdk.Request {
	p.t.Helper()
	seen, err := sdk.ParseRequest(string(r.AppendWire(nil)))
	if err != nil {
		p.t.Fatalf("the request does not survive encoding: %v", err)
	}
	return seen
}

// Expect fails the test unless the policy's answer matches want, as [sdk.Decision.Matches] has it.
func (p Policy) Expect(r *sdk.Request, want sdk.Decision) {
	p.t.Helper()
	if got := p.Decide(r); !got.Matches(want) {
		p.t.Errorf("%s: got %s; want %s", net.JoinHostPort(r.Host, strconv.Itoa(int(r.Port))), got, want)
	}
}

// To returns a request for HOST:PORT outside the cluster, in agent mode. A name
// is left unresolved. It panics on a malformed target.
func To(target string) *sdk.Request {
	host, portText, splitErr := net.SplitHostPort(target)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if splitErr != nil || portErr != nil {
		panic("sdktest: " + strconv.Quote(target) + " is not HOST:PORT")
	}
	ip, _ := netip.ParseAddr(host)
	return &sdk.Request{Host: host, AskedPort: uint16(port), IP: ip, Port: uint16(port), Mode: sdk.ModeAgent, Time: time.Now()}
}

// ToPod returns a request for a pod on the connected node "node-1", in pod mode.
func ToPod(namespace, name string, port uint16, labels map[string]string) *sdk.Request {
	r := To("10.42.1.7:" + strconv.Itoa(int(port)))
	r.Kind, r.Mode, r.InClusterCIDR = sdk.KindPod, sdk.ModePod, true
	r.Node = sdk.Node{Name: "node-1", Connected: true, Responsive: true, TakesPodTraffic: true}
	r.CIDRNode = r.Node
	r.Pod = sdk.Pod{Namespace: namespace, Name: name, Labels: sdk.NewLabels(labels), ServiceAccount: "default"}
	return r
}

// ToKubelet returns a request for the kubelet of a connected node, in agent mode.
func ToKubelet(node string, labels map[string]string) *sdk.Request {
	r := To("192.0.2.11:10250")
	r.Kind = sdk.KindKubelet
	r.Node = sdk.Node{Name: node, Labels: sdk.NewLabels(labels), Connected: true, Responsive: true}
	return r
}
