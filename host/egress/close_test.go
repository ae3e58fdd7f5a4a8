package egress

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

func (w *world) hold(targets ...string) {
	w.t.Helper()
	for _, target := range targets {
		if _, err := w.Dial(w.t.Context(), "test", target); err != nil {
			w.t.Error(err)
		}
	}
}

func (w *world) stillOpen() string {
	var targets []string
	for _, r := range w.tracker.Connections().Open {
		targets = append(targets, r.Target)
	}
	return fmt.Sprint(targets)
}

func TestCloseEndsOnlyTheChosenConnections(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.addService("web", "10.43.0.7", "10.42.1.5")
		w.hold("10.42.1.5:80", "10.42.2.5:80", "b:10250", "10.43.0.7:443", "a:10250", "198.51.100.1:443")
		for _, unclear := range []CloseRequest{{}, {All: true, Node: "a"}, {IDs: []uint64{1, 99}}} {
			if _, err := w.Close(t.Context(), unclear); err == nil || w.streams.Load() != 6 {
				t.Errorf("%+v gave %v and left %s", unclear, err, w.stillOpen())
			}
		}
		for _, c := range []struct {
			request CloseRequest
			left    string
		}{
			{CloseRequest{Node: "b", Pod: "ns/web-a"}, "[10.42.1.5:80 10.42.2.5:80 b:10250 10.43.0.7:443 a:10250 198.51.100.1:443]"},
			{CloseRequest{Node: "b"}, "[10.42.1.5:80 10.43.0.7:443 a:10250 198.51.100.1:443]"},
			{CloseRequest{Service: "ns/web"}, "[10.42.1.5:80 a:10250 198.51.100.1:443]"},
			{CloseRequest{IDs: []uint64{1}}, "[a:10250 198.51.100.1:443]"},
			{CloseRequest{Target: "192.0.2.1:10250"}, "[198.51.100.1:443]"},
			{CloseRequest{All: true}, "[]"},
		} {
			_, err := w.Close(t.Context(), c.request)
			equal(t, fmt.Sprintf("after %+v", c.request), fmt.Sprint(w.stillOpen(), err), c.left+"<nil>")
		}
	})
}

type closingChain struct {
	fakeChain
	needed chan struct{}
}

func (c closingChain) RecheckNeeded() <-chan struct{} { return c.needed }

func (c closingChain) Recheck(r *sdk.Request) (policy.Verdict, bool) {
	v := c.Decide(r)
	return v, v.Action == sdk.ActionDeny
}

func TestChangedPolicyClosesWhatItNowDenies(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		chain := closingChain{fakeChain{w}, make(chan struct{})}
		w.chain = chain
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go w.followPolicies(ctx)
		deny := func(denied func(*sdk.Request) bool) {
			w.policy = func(r *sdk.Request) sdk.Decision {
				if denied(r) {
					return sdk.Deny("banned")
				}
				return followFacts(r)
			}
			chain.needed <- struct{}{}
			synctest.Wait()
		}
		w.names = map[string][]string{"hook.example": {"198.51.100.1"}}
		w.addService("web", "10.43.0.7", "10.42.1.5")
		w.hold("10.43.0.7:443", "hook.example:443", "10.42.1.5:80", "10.42.2.5:80")

		deny(func(r *sdk.Request) bool { return r.Kind == sdk.KindService || !r.IP.IsValid() })
		equal(t, "the Service and the name count too", w.stillOpen(), "[10.42.1.5:80 10.42.2.5:80]")

		w.addNode("b", "192.0.2.2", func(n *routes.Node) { n.Labels = sdk.NewLabels(map[string]string{"stolen": ""}) })
		deny(func(r *sdk.Request) bool { return r.Node.Labels.Has("stolen") })
		equal(t, "labels are as they are now", w.stillOpen(), "[10.42.1.5:80]")

		w.outcomes["a 10.42.1.5:22"] = dialOutcome{after: time.Second}
		go w.hold("10.42.1.5:22")
		synctest.Wait()
		deny(func(r *sdk.Request) bool { return r.Port == 22 })
		time.Sleep(2 * time.Second)
		equal(t, "a dial that was under way", w.stillOpen(), "[10.42.1.5:80]")
		w.tracker.CloseAll()
	})
}
