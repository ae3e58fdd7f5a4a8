//go:build linux

package main

import (
	"fmt"
	"os"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	metricsAddress = "127.0.0.1:9090"
	maxKiBPerAgent = 150
	maxReturn      = time.Minute
)

// crowd is what a number of idle agents cost one server.
type crowd struct {
	agents      int
	kibEach     float64
	residentMiB float64
	cpuPercent  float64
	back        time.Duration
}

func connectAgents(t lab.T, o options) []table {
	if !o.only.MatchString("agents") {
		return nil
	}
	tenth, full := measureCrowd(t, o, o.agents/10), measureCrowd(t, o, o.agents)
	result := table{name: "agents", complete: true}
	result.rows = [][]string{
		{"Connected agents", fmt.Sprint(tenth.agents), fmt.Sprint(full.agents), "Target"},
		{
			"Server's heap and stacks for each, KiB", fmt.Sprintf("%.0f", tenth.kibEach), fmt.Sprintf("%.0f", full.kibEach),
			result.judge("memory for each agent", fmt.Sprint("≤ ", maxKiBPerAgent), max(tenth.kibEach, full.kibEach) <= maxKiBPerAgent),
		},
		{"Server's own resident memory in all, MiB", fmt.Sprintf("%.0f", tenth.residentMiB), fmt.Sprintf("%.0f", full.residentMiB), ""},
		{"Server's CPU while they idle, % of one core", fmt.Sprintf("%.1f", tenth.cpuPercent), fmt.Sprintf("%.1f", full.cpuPercent), ""},
		{
			"From SIGTERM until all are back, s", fmt.Sprintf("%.1f", tenth.back.Seconds()), fmt.Sprintf("%.1f", full.back.Seconds()),
			result.judge("return after a restart", fmt.Sprint("≤ ", maxReturn.Seconds()), max(tenth.back, full.back) <= maxReturn),
		},
	}
	return []table{result}
}

func measureCrowd(t lab.T, o options, agents int) crowd {
	l := lab.New(t)
	center, edge := l.Host(t, "center"), l.Host(t, "edge")
	defer center.PowerOff()
	defer edge.PowerOff()
	server := startServer(t, center, "--metrics-address="+metricsAddress, "--enable-pprof")
	sample := func(series string) (float64, error) {
		page, err := center.Get("http://" + metricsAddress + "/metrics")
		if err != nil {
			return 0, err
		}
		return traffic.Sample(page, series)
	}
	allConnected := func() error {
		n, err := sample("postern_tunnel_agents")
		if err == nil && int(n) != agents {
			err = fmt.Errorf("%.0f of %d are connected", n, agents)
		}
		return err
	}
	// Resident memory moves by more than 500 agents take, with the garbage of a start.
	heldKiB := func() (kib float64) {
		for range 2 { // the second empties the pools
			_, err := center.Get("http://" + metricsAddress + "/debug/pprof/heap?gc=1")
			must(t, err)
		}
		for _, series := range []string{"go_memstats_heap_inuse_bytes", "go_memstats_stack_inuse_bytes"} {
			bytes, err := sample(series)
			must(t, err)
			kib += bytes / 1024
		}
		return kib
	}
	// The baseline is a restarted server too.
	edge.Env = append(edge.Env, swarmVariable+"="+server.AgentToken(t))
	server.Restart(t)
	server.WaitReady(t)
	alone := heldKiB()

	self, err := os.Executable()
	must(t, err)
	edge.Start(t, self, server.URL(), fmt.Sprint(agents))
	lab.Within(t, 10*time.Minute, "the agents to join", allConnected)

	result, began := crowd{agents: agents}, time.Now()
	server.Restart(t)
	lab.Eventually(t, "the agents to return", allConnected)
	result.back = time.Since(began)
	server.WaitReady(t)

	idle := 3 * o.span
	before, err := sample("process_cpu_seconds_total")
	must(t, err)
	time.Sleep(idle)
	after, err := sample("process_cpu_seconds_total")
	must(t, err)
	must(t, allConnected())
	result.cpuPercent = 100 * (after - before) / idle.Seconds()
	result.residentMiB = statusKiB(t, server.Process, "RssAnon") / 1024
	result.kibEach = (heldKiB() - alone) / float64(agents)
	t.Logf("%+v", result)
	return result
}
