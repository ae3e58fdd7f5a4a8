package agent

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"github.com/postern-project/postern/host/join"
)

func server(n int, supervisorPort uint16) join.Server {
	ip := netip.AddrFrom4([4]byte{192, 0, 2, byte(n)})
	return join.Server{ID: strconv.Itoa(n), Supervisor: netip.AddrPortFrom(ip, supervisorPort), API: netip.AddrPortFrom(ip, 6443)}
}

func TestMemoryHoldsTheLiveServersAndTheLatestFormerOnes(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	var known, before []join.Server
	for range 500 {
		var live []join.Server
		for _, n := range random.Perm(12)[:1+random.IntN(maxFormerServers)] {
			live = append(live, server(n, 6443))
		}
		known = remembered(live, known)
		distinct := slices.Compact(slices.SortedFunc(slices.Values(known), join.Server.Compare))
		forgotten := slices.ContainsFunc(before, func(s join.Server) bool { return !slices.Contains(known, s) })
		if !slices.Equal(known[:len(live)], live) || len(known) > len(live)+maxFormerServers || len(distinct) != len(known) || forgotten {
			t.Fatalf("%v after %v gave %v", live, before, known)
		}
		before = live
	}
}

func TestTheConfiguredAddressIsTriedFirst(t *testing.T) {
	for _, c := range []struct {
		seed    string
		servers []join.Server
		want    []string
	}{
		{"lb.example:443", []join.Server{server(1, 6443)}, []string{"lb.example:443"}},
		{"192.0.2.2:6443", []join.Server{server(1, 6443), server(2, 6443)}, []string{"192.0.2.2:6443", "192.0.2.1:6443"}},
		{"lb.example:9345", []join.Server{server(1, 9345), server(2, 9345)}, []string{"lb.example:6443", "192.0.2.1:6443", "192.0.2.2:6443"}},
	} {
		n := &Node{options: Options{Seed: c.seed}}
		n.identity.Store(&identity{storedCluster: storedCluster{Entry: c.servers[0], Servers: c.servers}})
		if got := n.apiServers(); !slices.Equal(got, c.want) {
			t.Errorf("from %s: %v, want %v", c.seed, got, c.want)
		}
	}
}

func TestADeadServerIsNotAskedFirstAgain(t *testing.T) {
	n := &Node{options: Options{Seed: "192.0.2.1:6443"}}
	n.identity.Store(&identity{storedCluster: storedCluster{Servers: []join.Server{server(1, 6443), server(2, 6443)}}})
	round := func(dead string) (asked []string) {
		// A dead address uses up the caller's time, so no other is reached in that round.
		ctx, cancel := context.WithTimeout(t.Context(), 0)
		defer cancel()
		_, _ = fromAnyServer(ctx, n, func(address string) (struct{}, error) {
			if asked = append(asked, address); address == dead {
				return struct{}{}, context.DeadlineExceeded
			}
			return struct{}{}, nil
		})
		return asked
	}
	const first, second = "192.0.2.1:6443", "192.0.2.2:6443"
	got := slices.Concat(round(first), round(first), round(first), round(second), round(second))
	if want := []string{first, second, second, second, first}; !slices.Equal(got, want) {
		t.Errorf("asked %v, want %v", got, want)
	}
}
