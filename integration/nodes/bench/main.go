//go:build linux

// Command bench counts the bytes that an idle node sends and receives, beside a node of the last release.
package main

import (
	"flag"
	"fmt"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/lab"
)

const (
	// settle lets the traffic of the start end.
	settle = 45 * time.Second
	month  = 30 * 24 * time.Hour
)

var (
	window  = flag.Duration("window", 10*time.Minute, "how long to count; the slowest traffic has a period of 10m")
	servers = flag.Int("servers", 1, "servers in each cluster")
	write   = flag.Bool("write", false, "rewrite the table in docs/performance.md")
)

func main() {
	flag.Parse()
	lab.Program(run, lab.NodeTools, lab.Release)
}

func check(t lab.T, err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// A node is a column of the table.
type node struct {
	title   string
	host    *lab.Host
	server  *lab.Server
	capture *capture
}

type cluster struct {
	lab   *lab.Lab
	build *lab.Need
	first *lab.Server
}

func startCluster(t lab.T, build *lab.Need) *cluster {
	c := &cluster{lab: lab.New(t), build: build}
	args := []string{"--disable-agent", "--disable-scheduler", "--disable=coredns", "--debug=false"}
	for i := range *servers {
		host := c.lab.Host(t, fmt.Sprint("server", i))
		if host.Build = build; i == 0 {
			c.first = host.StartServer(t, args...)
		} else {
			host.JoinServer(t, c.first, args...).WaitReady(t)
		}
	}
	return c
}

func (c *cluster) startNode(t lab.T, name, title string, args ...string) node {
	n := node{title: title, host: c.lab.NodeHost(t, name), server: c.first}
	n.host.Build, n.capture = c.build, startCapture(t, n.host)
	n.host.StartAgent(t, c.first, append(args, "--debug=false")...)
	c.first.WaitKubectl(t, name, "get", "node", name)
	c.first.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %[1]s, containers: [{name: main, image: %q}]}}", name, lab.BusyboxImage))
	return n
}

func run(t lab.T) {
	released, today := startCluster(t, lab.Release), startCluster(t, lab.Postern)
	slowLease := today.first.Host.WriteFile(t, "kubelet.yaml", "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nnodeLeaseDurationSeconds: 80\n")
	nodes := []node{
		released.startNode(t, "released", "Last release"),
		today.startNode(t, "default", "Defaults"),
		today.startNode(t, "slow-lease", "Lease of 80 s", "--kubelet-arg=config="+slowLease),
		today.startNode(t, "autonomous", "`node-autonomy`", "--node-autonomy"),
	}
	for _, n := range nodes {
		n.server.WaitKubectl(t, "Running", "get", "pod", n.host.Name)
	}
	t.Logf("Counting for %s.", *window)
	background.Pause(t.Context(), settle)
	for _, n := range nodes {
		n.capture.take()
	}
	if !background.Pause(t.Context(), *window) {
		return
	}
	rows := [][]string{{"MB in 30 days"}}
	for _, p := range parts {
		rows = append(rows, []string{string(p)})
	}
	rows = append(rows, []string{"In all"}, []string{"÷ last release"})
	totals := make([]int, len(nodes))
	for i, n := range nodes {
		megabytes := func(bytes int) string {
			return fmt.Sprintf("%.0f", float64(bytes)*month.Seconds()/window.Seconds()/1e6)
		}
		column, sums := []string{n.title}, byPart(t, n.capture, n.host)
		for _, p := range parts {
			column, totals[i] = append(column, megabytes(sums[p])), totals[i]+sums[p]
		}
		for row, cell := range append(column, megabytes(totals[i]), fmt.Sprintf("%.2f", float64(totals[i])/float64(totals[0]))) {
			rows[row] = append(rows[row], cell)
		}
	}
	fmt.Println(figures.Markdown(rows))
	if *write {
		check(t, figures.Publish("idle-traffic", rows))
	}
	if 2*totals[2] > totals[0] {
		t.Fatalf("the target was missed: with the longer lease, at most half of the last release's bytes")
	}
}
