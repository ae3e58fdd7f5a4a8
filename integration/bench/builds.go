//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

// tolerance is how much worse than the other build a figure may be.
const tolerance = 0.1

// compareBuilds takes the clean link's figures for this build and another in turn. Its table is never published.
func compareBuilds(t lab.T, o options, other *lab.Need) []table {
	l := lab.New(t)
	fields := [2]*field{newPosternField(t, l, o, "", lab.Postern, 0), newPosternField(t, l, o, "other-", other, 0)}
	for _, f := range fields {
		lab.Eventually(t, "the tunnel of "+f.edge.Name, f.routes[postern].Try)
	}
	time.Sleep(settleTime)
	result := table{rows: [][]string{{"Figure", "This build", "The other", "Ratio", "Target"}}}
	for _, f := range slices.DeleteFunc(allFigures(), func(f *figure) bool { return !o.only.MatchString(f.key) }) {
		var samples [2][]float64
		for turn := range 2 * o.runs {
			which := (turn + turn/2) % 2
			if f.delay > 0 {
				fields[which].edge.Delay(t, f.delay)
			}
			route := fields[which].routes[postern]
			sample, err := f.measure(route, o.span)
			must(t, err)
			samples[which] = append(samples[which], sample)
			lab.Eventually(t, "the tunnel to settle", route.Try)
		}
		t.Logf("%-34s %.0f against %.0f %s", f.title, samples[0], samples[1], f.unit)
		ours, theirs := quantile(samples[0], 0.5), quantile(samples[1], 0.5)
		goal, met := fmt.Sprint("≤ ", 1+tolerance), ours <= theirs*(1+tolerance)
		if f.moreIsBetter() {
			goal, met = fmt.Sprint("≥ ", 1-tolerance), ours >= theirs*(1-tolerance)
		}
		result.rows = append(result.rows, []string{
			f.title + ", " + f.unit, fmt.Sprintf("%.0f", ours), fmt.Sprintf("%.0f", theirs), fmt.Sprintf("%.2f", ours/theirs), result.judge(f.title, goal, met),
		})
	}
	return []table{result}
}
