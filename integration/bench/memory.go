//go:build linux

package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

// statusKiB reads one size from a process's /proc status.
func statusKiB(t lab.T, p *lab.Process, field string) (kib float64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	must(t, err)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	_, err = fmt.Sscan(rest, &kib)
	must(t, err)
	return kib
}

// idleAgents compares agents that have connected and carried one connection.
func idleAgents(t lab.T, f *field) table {
	whole := f.agents[postern]
	parts := []string{"VmRSS", "RssAnon", "RssFile"}
	measure := func(agent *lab.Process) (mib []float64) {
		for _, part := range parts {
			mib = append(mib, statusKiB(t, agent, part)/1024)
		}
		return mib
	}
	columns := [][]float64{measure(whole), measure(f.agents[konnectivity]), measure(f.agents[remotedialer])}
	// The small program takes the place of the other for a while, with the same arguments.
	whole.Stop(t)
	small := f.edge.Start(t, slices.Concat([]string{lab.PosternAgent.Path(t)}, whole.Args[slices.Index(whole.Args, "agent")+1:])...)
	lab.Eventually(t, "postern-agent's tunnel", f.routes[postern].Try)
	time.Sleep(5 * time.Second)
	columns = slices.Insert(columns, 0, measure(small))
	small.Stop(t)
	whole.Restart(t)
	lab.Eventually(t, "the tunnel to be back", f.routes[postern].Try)

	result := table{name: "idle", complete: true}
	result.rows = [][]string{{"Idle agent, MiB", "`postern-agent`", "`postern agent`", names[konnectivity], names[remotedialer], "Target"}}
	for i, title := range []string{"Resident", "of which its own: heap, stacks, data", "of which pages of the program file"} {
		row := []string{title}
		for _, column := range columns {
			row = append(row, fmt.Sprintf("%.1f", column[i]))
		}
		if row = append(row, ""); i == 0 {
			row[len(row)-1] = result.judge("idle agent", "`postern-agent` ≤ Konnectivity", columns[0][0] <= columns[2][0])
		}
		result.rows = append(result.rows, row)
	}
	return result
}
