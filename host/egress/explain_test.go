package egress

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

func (w *world) explain(target string, dial bool) Explanation {
	w.t.Helper()
	e, err := w.Explain(w.t.Context(), ExplainRequest{Target: target, Dial: dial})
	if err != nil {
		w.t.Fatalf("explain %s: %v", target, err)
	}
	return e
}

func TestExplainFindsWhatTheAPIServerWouldDial(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		add := func(name string, spec corev1.ServiceSpec) {
			w.index.SetService(routes.ServiceOf(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: spec}))
		}
		add("headless", corev1.ServiceSpec{ClusterIP: "None"})
		add("outside", corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "hook.example"})
		add("two", corev1.ServiceSpec{ClusterIP: "fd43::2", Ports: []corev1.ServicePort{{Name: "http", Port: 80}, {Name: "https", Port: 443}}})
		w.addPod("pending", "a", "")
		for subject, want := range map[string]string{
			"10.42.1.5:80":       "10.42.1.5:80",
			"pod/ns/web-a:80":    "10.42.1.5:80",
			"svc/ns/web":         "10.43.0.7:443",
			"service/ns/web:443": "10.43.0.7:443",
			"svc/ns/two:https":   "[fd43::2]:443",
			"svc/ns/outside:443": "hook.example:443",
			"node/b":             "192.0.2.2:10250",
			"node/b:9100":        "192.0.2.2:9100",
		} {
			equal(t, subject, w.explain(subject, false).Target, want)
		}
		for subject, want := range map[string]string{
			"pod/ns/web-a":        "give a port",
			"pod/web-a:80":        "pod/NAMESPACE/NAME:PORT",
			"pod/ns/nobody:80":    "there is no pod ns/nobody",
			"pod/ns/pending:80":   "no IP yet",
			"svc/ns/two":          "80 (http), 443 (https)",
			"svc/ns/web:80":       "443 (https)",
			"svc/ns/headless:80":  "headless",
			"node/nobody":         "there is no node nobody",
			"https://example.com": "HOST:PORT",
		} {
			if _, err := w.Explain(t.Context(), ExplainRequest{Target: subject}); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want an error with %q", subject, err, want)
			}
		}
		w.byName = true
		equal(t, "with Hostname preferred", w.explain("node/b", false).Target, "b:10250")
	})
}

func TestExplainNeitherDialsNorWaitsNorCounts(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		began := time.Now()
		w.dropAgent("a")
		e := w.explain("svc/ns/web", false)
		var story []string
		for _, step := range e.Steps {
			story = append(story, step.Address+" "+step.Answers[0].Decision)
		}
		equal(t, "steps", fmt.Sprint(story), "[10.43.0.7:443 pass 10.42.2.5:8443 tunnel b 10.42.1.5:8443 tunnel a]")
		equal(t, "route", e.Route.Way(), "tunnel to b")
		equal(t, "agents", e.Agents[0].Word()+" "+e.Agents[1].Word(), "absent connected")
		equal(t, "unknown pod", w.explain("10.42.9.9:80", false).Failure.Reason, ReasonNoRoute)
		w.policy = always(sdk.Tunnel("a", "").OrDirect())
		equal(t, "fallback", w.explain("10.42.1.5:80", false).Route.Fallback, true)
		dialled(t, w)
		equal(t, "time", time.Since(began), 0)
		w.explain("10.42.1.5:80", true)
		equal(t, "counted", w.metric("postern_egress_connections_total")+w.metric("postern_egress_fallbacks_total"), 0)
	})
}

func TestExplainWithADialNamesTheHopInTheWordsOfARealFailure(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.setAgent(tunnel.AgentInfo{Node: "b", Late: true})
		w.outcomes = map[string]dialOutcome{
			"a 10.42.1.5:1": agentSays(tunnel.ErrRefused, "no"), "a 10.42.1.5:2": agentSays(tunnel.ErrDialFailed, "no"),
			"a 10.42.1.5:3": hangs, "b 10.42.2.5:3": hangs, "direct 198.51.100.1:3": hangs,
		}
		for target, hop := range map[string]Hop{
			"10.42.1.5:0": HopRequest, "10.42.9.9:1": HopPolicy, "nowhere:1": HopDNS, "10.42.1.5:1": HopAgent,
			"10.42.1.5:2": HopAgentToDest, "10.42.1.5:3": HopAgentToDest, "10.42.2.5:3": HopServerToAgent, "198.51.100.1:3": HopServerToDest,
		} {
			explained := w.explain(target, true).Failure
			_, err := w.Dial(t.Context(), "test", target)
			equal(t, target, explained.Hop, hop)
			equal(t, target, explained.Error(), err.Error())
		}
	})
}

func FuzzParseSubject(f *testing.F) {
	for _, seed := range []string{"pod/ns/a:80", "svc/ns/a", "node/a", "a:1", "pod//:", "node/a/b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := parseSubject(text)
		if err == nil && s.kind != "" && (s.name == "" || !strings.Contains(text, s.namespace+"/"+s.name)) {
			t.Errorf("%q gave %+v", text, s)
		}
	})
}
