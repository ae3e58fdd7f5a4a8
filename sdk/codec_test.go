package sdk_test

import (
	"encoding/hex"
	"fmt"
	"go/build"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/wire"
)

func record(tag wire.Tag, values ...string) string {
	return string(wire.Append(nil, tag, strings.Join(values, "")))
}

// TestVersion1TagsNeverChange spells a whole request with the numbers of docs/abi.md.
func TestVersion1TagsNeverChange(t *testing.T) {
	const yes = "\x01"
	labels, wireLabels := sdk.NewLabels(map[string]string{"b": "", "a": "1"}), record(3, record(1, "a"), record(2, "1"), record(1, "b"), record(2))
	request := sdk.Request{
		Host: "host", AskedPort: 443, IP: netip.MustParseAddr("10.42.1.7"), Port: 0x1234, Kind: sdk.KindPod, InClusterCIDR: true,
		CIDRNode:     sdk.Node{Name: "cidr"},
		Node:         sdk.Node{Name: "node", Labels: labels, Connected: true, TakesPodTraffic: true, Local: true},
		Pod:          sdk.Pod{Name: "pod", Namespace: "ns", Labels: labels, ServiceAccount: "sa", HostNetwork: true},
		Service:      sdk.Service{Name: "svc", Namespace: "ns", Labels: labels, PortName: "https"},
		ServerIsNode: true, Mode: sdk.ModePod, Time: time.Unix(0, 258).UTC(),
	}
	want := record(1, "host") + record(2, "\xbb\x01") + record(3, "\x0a\x2a\x01\x07") + record(4, "\x34\x12") + record(5, "\x03") + record(6, yes) +
		record(7, record(1, "cidr")) +
		record(8, record(1, "node"), wireLabels, record(4, yes), record(5, yes), record(6, yes)) +
		record(9, record(1, "pod"), record(2, "ns"), wireLabels, record(7, "sa"), record(8, yes)) +
		record(10, record(1, "svc"), record(2, "ns"), wireLabels, record(9, "https")) +
		record(11, yes) + record(12, "pod") + record(13, "\x02\x01\x00\x00\x00\x00\x00\x00")
	if got := string(request.AppendWire(nil)); got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
	later := record(99, "a later field") + want + record(9, record(99, "and one in the pod"))
	if got, err := sdk.ParseRequest(later); err != nil || *got != request {
		t.Errorf("with later fields: got %+v, %v", got, err)
	}

	decision := sdk.Decision{Action: sdk.ActionTunnelAny, Reason: "why", Node: "node", Selector: "a=b", Fallback: true}
	if got, want := string(decision.AppendWire(nil)), record(1, "\x05")+record(2, "why")+record(3, "node")+record(4, "a=b")+record(5, yes); got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
	numbered := fmt.Sprint(sdk.Kind(0), sdk.Kind(1), sdk.Kind(2), sdk.Kind(3), sdk.Kind(4), sdk.Action(0), sdk.Action(1), sdk.Action(2), sdk.Action(3), sdk.Action(4))
	if numbered != "other kubelet node-port pod service pass direct deny unavailable tunnel" {
		t.Error(numbered)
	}
}

func TestLaterTagsNeverChangeEither(t *testing.T) {
	const yes = "\x01"
	request := sdk.Request{
		Node: sdk.Node{Responsive: true, Silent: true}, Pod: sdk.Pod{Services: sdk.NewNames("web", "all", "web")},
		Caller: sdk.CallerControlPlane, SharedAddress: true, CanRelay: true, Ranking: sdk.RankingOwners,
	}
	want := record(8, record(10, yes), record(11, yes)) + record(9, record(12, record(1, "all"), record(1, "web"))) +
		record(14, "\x01") + record(15, yes) + record(16, yes) + record(17, "\x02")
	if got, err := sdk.ParseRequest(want); string(request.AppendWire(nil)) != want || err != nil || *got != request {
		t.Errorf("got  %q, %v\nwant %q", request.AppendWire(nil), err, want)
	}
	decision := sdk.Relay("").AtMost(258, 3, "key")
	want = record(1, "\x06") + record(6, "key") + record(7, "\x02\x01\x00\x00") + record(8, "\x03\x00\x00\x00\x00\x00\x00\x00")
	if got, err := sdk.ParseDecision(want); string(decision.AppendWire(nil)) != want || err != nil || got != decision {
		t.Errorf("got  %q, %v\nwant %q", decision.AppendWire(nil), err, want)
	}
	for rank, want := range map[int32]string{0: "\x00\x00\x00\x00", -2: "\xfe\xff\xff\xff"} {
		if got, ranked, err := sdk.ParseRank(record(1, want)); string(sdk.AppendRank(nil, rank)) != record(1, want) || got != rank || !ranked || err != nil {
			t.Errorf("rank %d: got %q and %d, %v", rank, sdk.AppendRank(nil, rank), got, err)
		}
	}
}

func TestTheABIDocumentsExamplesAreRight(t *testing.T) {
	page, err := os.ReadFile("../docs/abi.md")
	if err != nil {
		t.Fatal(err)
	}
	digits := strings.Join(regexp.MustCompile(`(?m)^(?:[0-9a-f]{2}  ?)+`).FindAllString(string(page), -1), "")
	request := sdk.Request{Host: "192.0.2.7", AskedPort: 22, IP: netip.MustParseAddr("192.0.2.7"), Port: 22, Mode: sdk.ModeAgent}
	if got, want := strings.ReplaceAll(digits, " ", ""), hex.EncodeToString(sdk.Deny("no ssh").AppendWire(request.AppendWire(nil))); got != want {
		t.Errorf("the page has %s\nthe codec has %s", got, want)
	}
}

func randomRequest(random *rand.Rand) sdk.Request {
	flag := func() bool { return random.IntN(2) == 0 }
	text := func() string { return strings.Repeat("é\x00", random.IntN(3)*random.IntN(200)) }
	labels := func() sdk.Labels {
		m := map[string]string{}
		for range random.IntN(4) {
			m[text()] = text()
		}
		return sdk.NewLabels(m)
	}
	node := func() sdk.Node {
		return sdk.Node{Name: text(), Labels: labels(), Connected: flag(), TakesPodTraffic: flag(), Local: flag()}
	}
	return sdk.Request{
		Host: text(), AskedPort: uint16(random.Uint32()), Port: uint16(random.Uint32()), Kind: sdk.Kind(random.IntN(9)),
		IP:            []netip.Addr{{}, netip.IPv4Unspecified(), netip.MustParseAddr("2001:db8::7")}[random.IntN(3)],
		InClusterCIDR: flag(), CIDRNode: node(), Node: node(), ServerIsNode: flag(), Mode: sdk.Mode(text()),
		Pod:     sdk.Pod{Namespace: text(), Name: text(), Labels: labels(), ServiceAccount: text(), HostNetwork: flag()},
		Service: sdk.Service{Namespace: text(), Name: text(), Labels: labels(), PortName: text()},
		Time:    time.Unix(0, random.Int64()).UTC(),
	}
}

func TestRequestsSurviveTheCodec(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		want := randomRequest(random)
		message := string(want.AppendWire(nil))
		if got, err := sdk.ParseRequest(message); err != nil || *got != want {
			t.Fatalf("got %+v, %v\nwant %+v", got, err, want)
		}
		if _, err := sdk.ParseRequest(message[:len(message)-1]); err == nil {
			t.Fatal("a message that was cut short is accepted")
		}
	}
}

func FuzzMessages(f *testing.F) {
	request := randomRequest(rand.New(rand.NewPCG(3, 4)))
	f.Add(string(request.AppendWire(nil)))
	f.Add(string(sdk.TunnelAny("a=b", "why").OrDirect().AppendWire(nil)))
	f.Fuzz(func(t *testing.T, message string) {
		if r, err := sdk.ParseRequest(message); err == nil {
			_, _ = r.Pod.Labels.String(), r.Pod.Services.Has("")
			if again, err := sdk.ParseRequest(string(r.AppendWire(nil))); err != nil || *again != *r {
				t.Errorf("%+v became %+v, %v", r, again, err)
			}
		}
		if rank, ranked, err := sdk.ParseRank(message); err == nil && ranked && !strings.Contains(message, string(sdk.AppendRank(nil, rank))) {
			t.Errorf("%q does not hold the rank %d", message, rank)
		}
		if d, err := sdk.ParseDecision(message); err == nil {
			if again, err := sdk.ParseDecision(string(d.AppendWire(nil))); err != nil || again != d {
				t.Errorf("%+v became %+v, %v", d, again, err)
			}
		}
	})
}

// A policy's project holds a copy of sdk and nothing else, and builds offline.
func TestPoliciesNeedOnlyTheStandardLibraryAndTheSDK(t *testing.T) {
	const project = "github.com/postern-project/postern/"
	wasm := build.Default
	wasm.GOOS, wasm.GOARCH = "wasip1", "wasm"
	for _, pattern := range []string{"../sdk", "../sdk/*", "../modules/*", "../modules/internal/*", "../plugins/*"} {
		dirs, _ := filepath.Glob(pattern)
		if len(dirs) == 0 {
			t.Errorf("nothing matches %s", pattern)
		}
		for _, dir := range dirs {
			pkg, _ := wasm.ImportDir(dir, 0) // what is no package has no imports
			for _, path := range pkg.Imports {
				first, _, _ := strings.Cut(path, "/")
				if strings.Contains(first, ".") && !strings.HasPrefix(path, project+"sdk") && !strings.HasPrefix(path, project+"modules/internal/") {
					t.Errorf("%s imports %s", dir, path)
				}
			}
		}
	}
}
