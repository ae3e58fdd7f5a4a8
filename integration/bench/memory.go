//go:build linux

package main

import (
	"fmt"
	"os"
	"slices"
	"strings"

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
	result := table{name: "idle", complete: true, rows: [][]string{slices.Concat([]string{"Idle agent, MiB"}, names[:])}}
	for _, part := range [][2]string{{"VmRSS", "Resident"}, {"RssAnon", "of which its own: heap, stacks, data"}, {"RssFile", "of which pages of the program file"}} {
		row := []string{part[1]}
		for _, agent := range f.agents {
			row = append(row, fmt.Sprintf("%.1f", statusKiB(t, agent, part[0])/1024))
		}
		result.rows = append(result.rows, row)
	}
	return result
}
