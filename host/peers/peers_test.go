package peers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/internal/wgkey"
)

func peer(name, address, cidr string) Peer {
	return Peer{Name: name, Addresses: []netip.Addr{netip.MustParseAddr(address)}, PodCIDRs: []netip.Prefix{netip.MustParsePrefix(cidr)}}
}

func TestClaimsThatWouldDivertTrafficAreRefused(t *testing.T) {
	cluster := []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16"), netip.MustParsePrefix("fd00:42::/56")}
	old := Claim{peer("old", "192.0.2.1", "10.42.1.0/24"), time.Unix(1, 0)}
	for _, c := range []struct{ address, cidr, refusal string }{
		{"192.0.2.2", "10.42.2.0/24", ""},
		{"192.0.2.2", "fd00:42:0:2::/64", ""},
		{"192.0.2.2", "10.42.1.0/24", "overlaps"},
		{"192.0.2.2", "10.42.1.128/25", "overlaps"},
		{"192.0.2.2", "10.42.0.0/17", "overlaps"},
		{"192.0.2.2", "10.42.0.0/15", "not a part"},
		{"192.0.2.2", "0.0.0.0/0", "not a part"},
		{"192.0.2.2", "10.43.0.0/24", "not a part"},
		{"192.0.2.2", "10.42.2.7/24", "not a part"},
		{"10.42.1.9", "10.42.2.0/24", "inside cluster-cidr"},
	} {
		admitted, refused := Admit(cluster, []Claim{{peer("new", c.address, c.cidr), time.Unix(2, 0)}, old})
		if admitted[0].Name != "old" || len(admitted)+len(refused) != 2 || (c.refusal == "") != (refused["new"] == nil) ||
			!strings.Contains(fmt.Sprint(refused["new"]), c.refusal) {
			t.Errorf("%s at %s: admitted %v, refused %v; want %q", c.cidr, c.address, admitted, refused, c.refusal)
		}
	}
}

func TestOfTwoNodesWithOneKeyTheOlderIsAdmitted(t *testing.T) {
	var claims []Claim
	for i, key := range []wgkey.Public{{}, {}, {1}, {2}, {1}} {
		p := peer(fmt.Sprint("n", i), "192.0.2.1", fmt.Sprintf("10.42.%d.0/24", i))
		p.Key = key
		claims = append(claims, Claim{p, time.Unix(int64(i), 0)})
	}
	_, refused := Admit([]netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}, claims)
	if len(refused) != 1 || !strings.Contains(fmt.Sprint(refused["n4"]), "key of n2") {
		t.Errorf("refused %v", refused)
	}
}

// follow asks whichever table pick returns, and records the size of the last answer.
func follow(pick func() *Table, size *int) *Follower {
	return &Follower{Get: func(ctx context.Context, path string) (*http.Response, error) {
		w := httptest.NewRecorder()
		pick().ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, path, nil))
		*size = w.Body.Len()
		return w.Result(), ctx.Err()
	}}
}

func TestFollowerEndsUpWithTheTableWhicheverServerItAsks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	tables := []*Table{NewTable(), NewTable()}
	f := follow(func() *Table { return tables[random.IntN(2)] }, new(int))
	want, got := map[string]Peer{}, map[string]Peer(nil)
	for round := range 300 {
		// Sometimes more changes than the history holds; the second server skips some versions.
		for range 1 + random.IntN(2)*random.IntN(2*historySize) {
			n := random.IntN(8)
			name := fmt.Sprint("n", n)
			if want[name] = peer(name, fmt.Sprint("192.0.2.", random.IntN(2)), fmt.Sprintf("10.42.%d.0/24", n)); random.IntN(3) == 0 {
				delete(want, name)
			}
			tables[0].Replace(slices.Collect(maps.Values(want)))
		}
		tables[1].Replace(slices.Collect(maps.Values(want)))
		if got != nil && maps.EqualFunc(got, want, Peer.Equal) {
			continue // Next would rightly wait
		}
		var err error
		if got, err = f.Next(t.Context()); err != nil || !maps.EqualFunc(got, want, Peer.Equal) {
			t.Fatalf("round %d: got %v (%v), want %v", round, got, err, want)
		}
	}
}

func TestFollowerWaitsAndIsSentOnlyTheChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, size := NewTable(), 0
		f := follow(func() *Table { return table }, &size)
		ctx, cancel := context.WithTimeout(t.Context(), 3*longPoll+time.Second)
		defer cancel()
		if got, err := f.Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a table that has not synced answered %v, %v", got, err)
		}
		var all []Peer
		for i := range 250 {
			all = append(all, peer(fmt.Sprint("n", i), fmt.Sprint("192.0.2.", i), fmt.Sprintf("10.42.%d.0/24", i)))
		}
		table.Replace(all)
		if got, err := f.Next(t.Context()); err != nil || len(got) != len(all) {
			t.Fatalf("got %d peers, %v", len(got), err)
		}
		whole := size
		time.AfterFunc(time.Minute, func() { table.Replace(all) })
		time.AfterFunc(time.Hour, func() { table.Replace(all[1:]) })
		if got, err := f.Next(t.Context()); err != nil || len(got) != len(all)-1 || size > whole/100 {
			t.Errorf("got %d peers in %d bytes, %v; the whole table took %d", len(got), size, err, whole)
		}
	})
}

func FuzzUpdate(f *testing.F) {
	f.Add([]byte(`{"version":"2","partial":true,"peers":[{"name":"b","addresses":["192.0.2.2"],"podCIDRs":["10.42.2.0/24"]}],"gone":["a"]}`))
	f.Add([]byte(`{"version":"2","peers":[{"name":"b","addresses":[""]}]}`))
	f.Add([]byte(`{"version":"2","peers":[`))
	f.Fuzz(func(t *testing.T, body []byte) {
		before := map[string]Peer{"a": peer("a", "192.0.2.1", "10.42.1.0/24")}
		follower := &Follower{version: "1", peers: maps.Clone(before)}
		err := follower.read(bytes.NewReader(body))
		if err != nil && (follower.version != "1" || !maps.EqualFunc(follower.peers, before, Peer.Equal)) {
			t.Errorf("a refused update left %v", follower.peers)
		}
		for _, p := range follower.peers {
			if !p.wellFormed() {
				t.Errorf("accepted %v", p)
			}
		}
	})
}
