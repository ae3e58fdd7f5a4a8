//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// A figure is one row of the comparison.
type figure struct {
	key, title, unit string
	measure          measure
	delay            time.Duration // added to the round trip between the hosts
	// Postern's value over the better peer's must be at least, or for a time at most, target.
	target float64
	// bulk figures are also taken of the bare relay, and must reach shareOfRelay.
	bulk bool

	medians [contenders]float64
	relay   float64
}

const (
	megabytes, perSecond, microseconds = "MB/s", "a second", "µs"

	shareOfRelay = 0.9
)

func allFigures() []*figure {
	return []*figure{
		{key: "down", title: "One stream down", unit: megabytes, measure: throughput(traffic.Source, 1), target: 4.5, bulk: true},
		{key: "up", title: "One stream up", unit: megabytes, measure: throughput(traffic.Sink, 1), target: 4.5, bulk: true},
		{key: "eight", title: "Eight streams down", unit: megabytes, measure: throughput(traffic.Source, 8), target: 4.5, bulk: true},
		{key: "rtt", title: "Round trip", unit: microseconds, measure: roundTrip, target: 1},
		{key: "connect", title: "Connect to first byte", unit: microseconds, measure: connectToFirstByte, target: 1.15},
		{key: "rate", title: "Connects", unit: perSecond, measure: connectRate, target: 1},
		{key: "loaded", title: "Round trip p99 beside 4 × 20 MB/s", unit: microseconds, measure: loadedRoundTrip, target: 0.2},
		{key: "far", title: "One stream down at 50 ms", unit: megabytes, measure: farDownload, target: 2, delay: 50 * time.Millisecond},
	}
}

func (f *figure) moreIsBetter() bool { return f.unit != microseconds }

func (f *figure) ratio() float64 {
	if f.moreIsBetter() {
		return f.medians[postern] / max(f.medians[konnectivity], f.medians[remotedialer])
	}
	return f.medians[postern] / min(f.medians[konnectivity], f.medians[remotedialer])
}

func (f *figure) goal() (text string, met bool) {
	switch {
	case f.bulk:
		return fmt.Sprintf("≥ %g, and %g of the relay", f.target, shareOfRelay), f.ratio() >= f.target && f.medians[postern] >= shareOfRelay*f.relay
	case f.moreIsBetter():
		return fmt.Sprintf("≥ %g", f.target), f.ratio() >= f.target
	}
	return fmt.Sprintf("≤ %g", f.target), f.ratio() <= f.target
}

// take measures the tunnels in turn, and starts each round with another, so that a change in the machine's speed hits all alike.
func (f *figure) take(t lab.T, field *field, o options) {
	if f.delay > 0 {
		// Tunnels that were opened on the short link would first have to unlearn it.
		field.powerOff()
		field = newField(t, o, f.delay)
		defer field.powerOff()
		time.Sleep(settleTime)
	}
	routes, titles := slices.Clone(field.routes[:]), slices.Clone(names[:])
	if f.bulk {
		routes, titles = append(routes, field.relay), append(titles, "Bare relay")
	}
	samples := make([][]float64, len(routes))
	for run := range o.runs {
		for turn := range routes {
			who := (run + turn) % len(routes)
			sample, err := f.measure(routes[who], o.span)
			if err != nil {
				t.Fatalf("%s, %s: %v", titles[who], f.title, err)
			}
			samples[who] = append(samples[who], sample)
			// A new connection gets through once the tunnel has worked off its backlog.
			lab.Eventually(t, titles[who]+" to settle", routes[who].Try)
		}
	}
	for who, all := range samples {
		t.Logf("%-34s %-13s %.0f %s", f.title, titles[who], all, f.unit)
		if median := quantile(all, 0.5); who < contenders {
			f.medians[who] = median
		} else {
			f.relay = median
		}
	}
}

func compareTunnels(t lab.T, o options) (tables []table) {
	figures := slices.DeleteFunc(allFigures(), func(f *figure) bool { return !o.only.MatchString(f.key) })
	idle := o.only.MatchString("idle")
	if len(figures) == 0 && !idle {
		return nil
	}
	field := newField(t, o, 0)
	defer field.powerOff()
	time.Sleep(settleTime)
	if idle {
		tables = append(tables, idleAgents(t, field))
	}
	if len(figures) == 0 {
		return tables
	}

	result := table{
		name: "tunnel", complete: len(figures) == len(allFigures()),
		rows: [][]string{slices.Concat([]string{"Figure"}, names[:], []string{"Bare TLS relay", "Postern ÷ better peer", "Target"})},
	}
	for _, f := range figures {
		f.take(t, field, o)
		row := []string{f.title + ", " + f.unit}
		for _, median := range f.medians {
			row = append(row, fmt.Sprintf("%.0f", median))
		}
		if row = append(row, ""); f.bulk {
			row[len(row)-1] = fmt.Sprintf("%.0f", f.relay)
		}
		goal, met := f.goal()
		result.rows = append(result.rows, append(row, fmt.Sprintf("%.2f", f.ratio()), result.judge(f.title, goal, met)))
	}
	result.chart = chart(figures)
	return append(tables, result)
}
