//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	metricsAddress = "127.0.0.1:9090"
	maxKiBPerAgent = 100
	maxReturn      = 30 * time.Second
	// joinLimit ends a run that is stuck.
	joinLimit = 10 * time.Minute
)

// crowd is what a number of agents cost one server.
type crowd struct {
	agents, connected int
	kibEach           float64
	residentMiB       float64
	cpuPercent        float64
	back, peerChange  time.Duration
}

func connectAgents(t lab.T, o options) []table {
	if !o.only.MatchString("agents") {
		return nil
	}
	tenth, full := measureCrowd(t, o, o.agents/10), measureCrowd(t, o, o.agents)
	result := table{name: "agents", complete: true}
	row := func(title, format string, of func(crowd) float64, target string) []string {
		return []string{title, fmt.Sprintf(format, of(tenth)), fmt.Sprintf(format, of(full)), target}
	}
	result.rows = [][]string{
		row("Agents", "%.0f", func(c crowd) float64 { return float64(c.agents) }, "Target"),
		row("Nodes whose TunnelConnected stayed true through a restart", "%.0f", func(c crowd) float64 { return float64(c.connected) },
			result.judge("connected agents", "all", tenth.connected == tenth.agents && full.connected == full.agents)),
		row("From SIGTERM until all tunnels and polls are back, s", "%.1f", func(c crowd) float64 { return c.back.Seconds() },
			result.judge("return after a restart", fmt.Sprint("≤ ", maxReturn.Seconds()), max(tenth.back, full.back) <= maxReturn)),
		row("Server's heap and stacks for each, KiB", "%.0f", func(c crowd) float64 { return c.kibEach },
			result.judge("memory for each agent", fmt.Sprint("≤ ", maxKiBPerAgent, ", and not growing"), full.kibEach <= min(tenth.kibEach, maxKiBPerAgent))),
		row("Server's own resident memory in all, MiB", "%.0f", func(c crowd) float64 { return c.residentMiB }, ""),
		row("Server's CPU while they idle, % of one core", "%.1f", func(c crowd) float64 { return c.cpuPercent }, ""),
		row("Until all have heard of a new pod network, s", "%.1f", func(c crowd) float64 { return c.peerChange.Seconds() }, ""),
	}
	return []table{result}
}

// crowdLab is a server, and the host of all its agents.
type crowdLab struct {
	t            lab.T
	center, edge *lab.Host
	agents       int
}

func measureCrowd(t lab.T, o options, agents int) crowd {
	l := lab.New(t)
	s := crowdLab{t, l.Host(t, "center"), l.Host(t, "edge"), agents}
	defer s.center.PowerOff()
	defer s.edge.PowerOff()
	server := startServer(t, s.center, "--metrics-address="+metricsAddress, "--enable-pprof", "--cluster-cidr=10.128.0.0/9")
	s.edge.Env = append(s.edge.Env, swarmVariable+"="+server.AgentToken(t))
	s.edge.Run(t, "sh", "-c", "echo 10000 65535 >/proc/sys/net/ipv4/ip_local_port_range").OK(t)
	// The baseline is a restarted server too.
	server.Restart(t)
	server.WaitReady(t)
	alone := s.heldKiB()

	self, err := os.Executable()
	must(t, err)
	began, nodes := time.Now(), server.Client(t).CoreV1().Nodes()
	running := s.edge.Start(t, self, server.URL(), fmt.Sprint(agents))
	s.registerNodes(nodes)
	var version string
	lab.Within(t, joinLimit, "the agents to renew, and to agree on their peers", func() (err error) {
		if !running.Running() {
			t.Fatalf("the agents have exited")
		}
		version, err = s.settled()
		return errors.Join(err, s.allHere())
	})
	t.Logf("%d agents joined, were marked as connected and renewed in %s", agents, time.Since(began).Round(time.Second))

	result, began := crowd{agents: agents}, time.Now()
	server.Restart(t)
	lab.Eventually(t, "the agents to return", s.allHere)
	result.back = time.Since(began)
	server.WaitReady(t)

	changed := time.Now()
	_, err = nodes.Patch(t.Context(), describeNode(0).Name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"podCIDR":%q}}`, podCIDR(0)), metav1.PatchOptions{})
	must(t, err)
	lab.Eventually(t, "the change of peers", func() error {
		now, err := s.settled()
		if err == nil && now == version {
			err = errors.New("the agents have the old list")
		}
		return err
	})
	result.peerChange = time.Since(changed)

	idle := 3 * o.span
	before := s.mustSample("process_cpu_seconds_total")
	time.Sleep(idle)
	result.cpuPercent = 100 * (s.mustSample("process_cpu_seconds_total") - before) / idle.Seconds()
	must(t, s.allHere())
	result.residentMiB = statusKiB(t, server.Process, "RssAnon") / 1024
	result.kibEach = (s.heldKiB() - alone) / float64(agents)

	list, err := nodes.List(t.Context(), metav1.ListOptions{})
	must(t, err)
	for i := range list.Items {
		if since, connected := connectedSince(&list.Items[i]); connected && since.Before(began) {
			result.connected++
		}
	}
	t.Logf("%+v", result)
	return result
}

func podCIDR(i int) string { return fmt.Sprintf("10.%d.%d.0/24", 128+i>>8, i&0xff) }

func connectedSince(node *corev1.Node) (time.Time, bool) {
	i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == "TunnelConnected" && c.Status == corev1.ConditionTrue
	})
	if i < 0 {
		return time.Time{}, false
	}
	return node.Status.Conditions[i].LastTransitionTime.Time, true
}

// registerNodes does what the kubelets would, and returns once the server has marked every Node as
// connected. The first has no pod CIDR yet.
func (s crowdLab) registerNodes(nodes typedcorev1.NodeInterface) {
	ctx := s.t.Context()
	changes, err := nodes.Watch(ctx, metav1.ListOptions{TimeoutSeconds: new(int64(joinLimit.Seconds()))})
	must(s.t, err)
	defer changes.Stop()
	created := make(chan error, 1)
	go func() {
		err := forEach(s.agents, func(i int) error {
			d := describeNode(i)
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: d.Name}, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
				{Type: corev1.NodeInternalIP, Address: d.InternalIPs[0].String()}, {Type: corev1.NodeHostName, Address: d.Name},
			}}}
			if i > 0 {
				node.Spec.PodCIDR = podCIDR(i)
			}
			_, err := nodes.Create(ctx, node, metav1.CreateOptions{})
			return err
		})
		if created <- err; err != nil {
			changes.Stop()
		}
	}()
	marked := map[string]bool{}
	for change := range changes.ResultChan() {
		if node, ok := change.Object.(*corev1.Node); ok {
			if _, connected := connectedSince(node); connected {
				marked[node.Name] = true
			}
		}
		if len(marked) == s.agents {
			break
		}
	}
	if must(s.t, <-created); len(marked) < s.agents {
		s.t.Fatalf("the watch of the Nodes ended with %d of %d marked as connected", len(marked), s.agents)
	}
}

// settled returns the version of the list of peers, once every agent has it and has renewed.
func (s crowdLab) settled() (version string, err error) {
	var state swarmState
	page, err := s.edge.Get("http://" + swarmAddress)
	if err = errors.Join(err, json.Unmarshal([]byte(page), &state)); err != nil {
		return "", err
	}
	for version, agents := range state.Peers {
		if agents == s.agents && state.Renewed == s.agents {
			return version, nil
		}
	}
	return "", fmt.Errorf("of %d agents: %+v", s.agents, state)
}

// allHere holds once each agent has its tunnel, and a connection for its long poll.
func (s crowdLab) allHere() error {
	page, err := s.center.Get("http://" + metricsAddress + "/metrics")
	tunnels, tunnelsErr := traffic.Sample(page, "postern_tunnel_agents")
	polls, pollsErr := traffic.Sample(page, "postern_supervisor_connections")
	if err = errors.Join(err, tunnelsErr, pollsErr); err == nil && int(min(tunnels, polls)) < s.agents {
		err = fmt.Errorf("of %d agents, %.0f have a tunnel and %.0f poll", s.agents, tunnels, polls)
	}
	return err
}

func (s crowdLab) mustSample(series string) float64 {
	page, err := s.center.Get("http://" + metricsAddress + "/metrics")
	must(s.t, err)
	value, err := traffic.Sample(page, series)
	must(s.t, err)
	return value
}

// heldKiB is not the resident memory, which moves by more than 500 agents take, with the garbage of a start.
func (s crowdLab) heldKiB() float64 {
	for range 2 { // the second empties the pools
		_, err := s.center.Get("http://" + metricsAddress + "/debug/pprof/heap?gc=1")
		must(s.t, err)
	}
	return (s.mustSample("go_memstats_heap_inuse_bytes") + s.mustSample("go_memstats_stack_inuse_bytes")) / 1024
}
