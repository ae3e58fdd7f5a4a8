package policy

import (
	"fmt"
	"testing"

	"github.com/postern-project/postern/host/config"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

// preferring ranks one asked port above the rest.
func preferring(port uint16) []byte {
	high, low := string(sdk.AppendRank(nil, 7)), string(sdk.AppendRank(nil, -7))
	m := w.Module{Data: high + low}
	m.Rank = w.AskedPortIs(port) + w.If + w.Span(0, len(high)) + w.Return + w.End + w.Span(len(high), len(low))
	return m.Binary()
}

func TestEarlierRankCountsFirstAndAFaultyOneNotAtAll(t *testing.T) {
	r := newRig(t)
	check := func(when, want string) {
		t.Helper()
		r.Reload()
		candidates := []*sdk.Request{sdktest.To("192.0.2.7:1"), sdktest.To("192.0.2.7:2"), sdktest.To("192.0.2.7:3"), sdktest.To("192.0.2.7:4")}
		if got := fmt.Sprint(r.Rank(candidates)); got != want {
			t.Errorf("%s: the places are %s, want %s", when, got, want)
		}
	}
	r.write("a-denies.wasm", w.Answering(sdk.Deny("")).Binary())
	r.write("a-declines.wasm", w.Module{Rank: w.Pass}.Binary())
	check("with no ranker", "[0 0 0 0]")
	r.write("b.wasm", preferring(3))
	r.write("c.wasm", preferring(2))
	check("with two", "[2 1 0 2]")
	r.write("a-spins.wasm", w.Module{Rank: w.Spin + w.Pass}.Binary())
	r.write("a-traps.wasm", w.Module{Rank: w.Unreachable}.Binary())
	r.write("a-garbles.wasm", w.Module{Data: "garbage", Rank: w.Span(0, 7)}.Binary())
	check("beside faulty ones", "[2 1 0 2]")
	r.configure("b", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	check("with the first monitored", "[1 0 1 1]")
}
