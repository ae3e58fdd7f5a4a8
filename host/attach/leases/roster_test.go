package leases

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/postern-project/postern/host/tunnel"
)

func TestRosterHoldsThroughAnOutageAndDropsTheSilent(t *testing.T) {
	client, failing := fake.NewSimpleClientset(), map[string]error{}
	client.PrependReactor("*", "leases", func(action clienttesting.Action) (bool, runtime.Object, error) {
		err := failing[action.GetVerb()]
		return err != nil, nil, err
	})
	roster := func(id, hash string) *Roster {
		return New(Self{tunnel.ServerInfo{ID: id}, hash}, "ns", client, slog.New(slog.DiscardHandler))
	}
	a, now := roster("a", "one"), time.Now()
	expect := func(d time.Duration, want string) {
		t.Helper()
		for end := now.Add(d); now.Before(end); now = now.Add(listEvery) {
			a.round(t.Context(), now)
		}
		var ids []string
		for _, server := range a.Servers() {
			ids = append(ids, server.ID)
		}
		if have := strings.Join(ids, " "); have != want {
			t.Fatalf("have %q, want %q", have, want)
		}
	}
	// Its clock is a day behind.
	roster("b", "two").round(t.Context(), now.Add(-24*time.Hour))
	expect(lifetime/2, "a b")
	if items := a.report(t.Context()); !items[0].Healthy || !strings.Contains(items[1].Detail, "another token") {
		t.Errorf("the report is %+v", items)
	}
	failing["list"] = errors.New("connection refused")
	expect(time.Hour, "a b")
	clear(failing)
	failing["update"] = apierrors.NewInternalError(errors.New("failed calling webhook"))
	expect(time.Hour, "* a b")
	clear(failing)
	expect(lifetime/2, "a b")
	expect(lifetime, "a")
}

func TestMergedNetworksCoverTheSameAddresses(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	covers := func(prefixes []netip.Prefix, ip netip.Addr) bool {
		return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(ip) })
	}
	at := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(n), 0}) }
	for range 500 {
		given := []netip.Prefix{netip.MustParsePrefix("fd00::/64")}
		for range random.IntN(20) {
			given = append(given, netip.PrefixFrom(at(random.IntN(32)), 22+random.IntN(3)))
		}
		merged := merge(slices.Clone(given))
		for n := range 40 {
			if covers(given, at(n)) != covers(merged, at(n)) || !covers(merged, given[0].Addr()) {
				t.Fatalf("%v became %v", given, merged)
			}
		}
	}
	var run []netip.Prefix
	for n := range 256 {
		run = append(run, netip.PrefixFrom(at(n), 24))
	}
	if merged := merge(run); len(merged) != 1 {
		t.Errorf("a whole /16 became %v", merged)
	}
}
