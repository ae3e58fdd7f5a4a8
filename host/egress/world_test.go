package egress

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

// A world is a Router among stand-ins for the chain, the agents and the
// network, none of which touches a socket.
type world struct {
	*Router

	t        *testing.T
	registry *prometheus.Registry
	logged   lockedBuffer
	streams  atomic.Int32 // open now

	// Set these before dialling.
	policy   sdk.Policy
	broken   error
	caller   sdk.Caller
	ranker   sdk.Ranker
	builtin  bool
	outcomes map[string]dialOutcome // by "NODE ADDRESS" or "direct ADDRESS"; others connect at once
	names    map[string][]string

	mu       sync.Mutex // guards the rest
	agents   map[string]tunnel.AgentInfo
	changed  chan struct{}
	requests []sdk.Request
	dials    []string
}

type dialOutcome struct {
	after time.Duration
	err   error
}

var hangs = dialOutcome{after: time.Hour}

func agentSays(cause error, detail string) dialOutcome {
	return dialOutcome{err: &tunnel.DialError{Cause: cause, Detail: detail}}
}

// followFacts tunnels to whatever has a node, and lets Services be resolved.
func followFacts(r *sdk.Request) sdk.Decision {
	switch {
	case r.Kind == sdk.KindService:
		return sdk.Pass()
	case r.Node.Name != "":
		return sdk.Tunnel(r.Node.Name, "")
	case r.InClusterCIDR:
		return sdk.Unavailable("unknown pod")
	}
	return sdk.Direct("")
}

// newWorld has nodes a and b, connected, each with a pod, and a Service for both pods.
func newWorld(t *testing.T) *world {
	w := &world{t: t, registry: prometheus.NewRegistry(), policy: followFacts, ranker: rankByFacts, outcomes: map[string]dialOutcome{}, agents: map[string]tunnel.AgentInfo{}, changed: make(chan struct{})}
	log := slog.New(slog.NewTextHandler(&w.logged, &slog.HandlerOptions{Level: slog.LevelDebug}))
	synced := make(chan struct{})
	close(synced)
	w.Router = NewRouter(Options{
		Log: log, Synced: synced, Chain: fakeChain{w}, Tunnels: fakeTunnels{w}, Network: fakeNetwork{w}, Ledger: NewTracker(w.registry, nil),
		Index: routes.NewIndex(log, routes.Networks{
			Cluster: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")},
			Service: []netip.Prefix{netip.MustParsePrefix("10.43.0.0/16")},
		}),
		Mode: func() sdk.Mode { return sdk.ModePod },
	})
	for i, name := range []string{"a", "b"} {
		w.addNode(name, fmt.Sprint("192.0.2.", i+1))
		w.addPod("web-"+name, name, fmt.Sprintf("10.42.%d.5", i+1))
		w.setAgent(tunnel.AgentInfo{Node: name, Mode: "pod"})
	}
	w.addService("web", "10.43.0.7", "10.42.1.5", "10.42.2.5")
	return w
}

func (w *world) addNode(name, ip string, edits ...func(*routes.Node)) {
	n := routes.NodeOf(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"site": "lab", "name": name}},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: ip}}},
	})
	for _, edit := range edits {
		edit(n)
	}
	w.index.SetNode(n)
}

func (w *world) addPod(name, node, ip string) {
	w.index.SetPod(routes.PodOf(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, Labels: map[string]string{"app": "web"}},
		Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: "robot"},
		Status:     corev1.PodStatus{PodIP: ip},
	}))
}

// addService leads port 443, named https, to port 8443.
func (w *world) addService(name, ip string, endpoints ...string) {
	meta := metav1.ObjectMeta{Namespace: "ns", Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}}
	slice := &discoveryv1.EndpointSlice{ObjectMeta: meta, Ports: []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(8443))}}}
	for _, address := range endpoints {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{address}})
	}
	w.index.SetEndpointSlice(routes.EndpointSliceOf(slice))
	w.index.SetService(routes.ServiceOf(&corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{ClusterIP: ip, Ports: []corev1.ServicePort{{Name: "https", Port: 443}}}}))
}

func (w *world) setAgent(info tunnel.AgentInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.agents[info.Node] = info
	close(w.changed)
	w.changed = make(chan struct{})
}

func (w *world) dropAgent(node string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.agents, node)
}

// reach dials, and returns the route and how long that took.
func (w *world) reach(target string) (Route, time.Duration) {
	w.t.Helper()
	began := time.Now()
	conn, err := w.dial(w.t.Context(), w.caller, "test", target)
	if err != nil {
		w.t.Fatalf("%s: %v", target, err)
	}
	defer conn.Close()
	return conn.Record().Route, time.Since(began)
}

// miss dials, expects a failure that says each of the parts, and returns how long that took.
func (w *world) miss(target string, reason Reason, parts ...string) time.Duration {
	w.t.Helper()
	began := time.Now()
	_, f := w.dial(w.t.Context(), w.caller, "test", target)
	if f == nil {
		w.t.Fatalf("%s: connected, want %s", target, reason)
	}
	if f.Reason != reason || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(f.Error(), part) }) {
		w.t.Errorf("%s: got %s %q, want %s with %q", target, f.Reason, f, reason, parts)
	}
	return time.Since(began)
}

// takeDials returns and forgets the dials so far.
func (w *world) takeDials() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	dials := w.dials
	w.dials = nil
	return dials
}

// metric sums the series of that name which carry all of the label values.
func (w *world) metric(name string, values ...string) (sum float64) {
	families, err := w.registry.Gather()
	if err != nil {
		w.t.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			found := 0
			for _, label := range m.GetLabel() {
				if slices.Contains(values, label.GetValue()) {
					found++
				}
			}
			if family.GetName() == name && found == len(values) {
				sum += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return sum
}

func (w *world) play(ctx context.Context, dial string) (Stream, error) {
	w.mu.Lock()
	w.dials = append(w.dials, dial)
	w.mu.Unlock()
	o := w.outcomes[dial]
	select {
	case <-time.After(o.after):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if o.err != nil {
		return nil, o.err
	}
	w.streams.Add(1)
	return &fakeStream{close: sync.OnceFunc(func() { w.streams.Add(-1) })}, nil
}

type fakeChain struct{ *world }

func (c fakeChain) Decide(r *sdk.Request) policy.Verdict {
	c.mu.Lock()
	c.requests = append(c.requests, *r)
	c.mu.Unlock()
	d := c.policy(r)
	selector, _ := labels.Parse(d.Selector)
	v := policy.Verdict{Decision: d, Module: "guard", Selector: selector, Err: c.broken}
	if c.builtin {
		v.Module = "builtin/pod"
	}
	return v
}

func (c fakeChain) Rank(requests []*sdk.Request) []int {
	places := make([]int, len(requests))
	for i, r := range requests {
		for _, other := range requests {
			if c.ranker(other) > c.ranker(r) {
				places[i]++
			}
		}
	}
	return places
}

func rankByFacts(r *sdk.Request) int32 {
	if r.Ranking == sdk.RankingEndpoints && r.Node.Responsive || r.Ranking == sdk.RankingOwners && (r.Node.Connected || !r.Node.Silent) {
		return 1
	}
	return 0
}

func (c fakeChain) Explain(r *sdk.Request) (policy.Verdict, []policy.Step) {
	v := c.Decide(r)
	return v, []policy.Step{{Module: v.Module, Decision: v.Decision, Err: v.Err}}
}

type fakeTunnels struct{ *world }

func (f fakeTunnels) Dial(ctx context.Context, node string, target tunnel.Target) (Stream, error) {
	for began := time.Now(); !f.connected(node); time.Sleep(100 * time.Millisecond) {
		if !f.Expected(node) || ctx.Err() != nil || time.Since(began) >= 6*time.Second {
			return nil, &tunnel.DialError{Cause: tunnel.ErrNoAgent}
		}
	}
	if target.Kubelet {
		target.Address += " kubelet"
	}
	stream, err := f.play(ctx, node+" "+target.Address)
	if deadline, _ := ctx.Deadline(); err != nil && !time.Now().Before(deadline) {
		err = &tunnel.DialError{Cause: tunnel.ErrTimeout}
	}
	return stream, err
}

func (f fakeTunnels) Agent(node string) (tunnel.AgentInfo, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	info, ok := f.agents[node]
	return info, ok
}

func (fakeTunnels) Expected(node string) bool { return node == "a" }

func (f fakeTunnels) Changed() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.changed
}

type fakeNetwork struct{ *world }

func (n fakeNetwork) Dial(ctx context.Context, address string) (Stream, error) {
	return n.play(ctx, "direct "+address)
}

func (n fakeNetwork) Resolve(_ context.Context, name string) (ips []netip.Addr, err error) {
	for _, text := range n.names[name] {
		ips = append(ips, netip.MustParseAddr(text))
	}
	if ips == nil {
		err = &net.DNSError{Err: "no such host", Name: name}
	}
	return ips, err
}

// fakeStream swallows what is written, and has nothing to read.
type fakeStream struct {
	close func()
	up    atomic.Int64
}

func (s *fakeStream) Read([]byte) (int, error)      { return 0, io.EOF }
func (s *fakeStream) Write(p []byte) (int, error)   { s.up.Add(int64(len(p))); return len(p), nil }
func (s *fakeStream) Close() error                  { s.close(); return nil }
func (s *fakeStream) CloseWrite() error             { return nil }
func (s *fakeStream) Splice(net.Conn)               { s.close() }
func (s *fakeStream) Transferred() (up, down int64) { return s.up.Load(), 0 }

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
