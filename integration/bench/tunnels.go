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
	target            float64
	belowKonnectivity bool

	medians [contenders]float64
}

const perSecond = "MB/s"

func allFigures() []*figure {
	return []*figure{
		{key: "down", title: "One stream down", unit: perSecond, measure: throughput(traffic.Source, 1), target: 3},
		{key: "up", title: "One stream up", unit: perSecond, measure: throughput(traffic.Sink, 1), target: 3},
		{key: "eight", title: "Eight streams down", unit: perSecond, measure: throughput(traffic.Source, 8), target: 3},
		{key: "rtt", title: "Round trip", unit: "µs", measure: roundTrip, target: 1.25, belowKonnectivity: true},
		{key: "connect", title: "Connect to first byte", unit: "µs", measure: connectToFirstByte, target: 1.5, belowKonnectivity: true},
		{key: "loaded", title: "Round trip p99 beside 4 × 20 MB/s", unit: "µs", measure: loadedRoundTrip, target: 0.5},
		{key: "far", title: "One stream down at 50 ms", unit: perSecond, target: 1, delay: 50 * time.Millisecond,
			measure: func(route traffic.Route, span time.Duration) (float64, error) {
				return throughput(traffic.Source, 1)(route, 2*span)
			}},
	}
}

func (f *figure) moreIsBetter() bool { return f.unit == perSecond }

func (f *figure) ratio() float64 {
	if f.moreIsBetter() {
		return f.medians[postern] / max(f.medians[konnectivity], f.medians[remotedialer])
	}
	return f.medians[postern] / min(f.medians[konnectivity], f.medians[remotedialer])
}

func (f *figure) goal() (text string, met bool) {
	if f.moreIsBetter() {
		return fmt.Sprintf("≥ %g", f.target), f.ratio() >= f.target
	}
	text, met = fmt.Sprintf("≤ %g", f.target), f.ratio() <= f.target
	if f.belowKonnectivity {
		return text + ", below Konnectivity", met && f.medians[postern] < f.medians[konnectivity]
	}
	return text, met
}

// take measures the tunnels in turn, and starts each round with another, so that a change in the machine's speed hits all alike.
func (f *figure) take(t lab.T, field *field, o options) {
	if f.delay > 0 {
		field.edge.Delay(t, f.delay)
	}
	var samples [contenders][]float64
	for run := range o.runs {
		for turn := range contenders {
			who := (run + turn) % contenders
			sample, err := f.measure(field.routes[who], o.span)
			if err != nil {
				t.Fatalf("%s, %s: %v", names[who], f.title, err)
			}
			samples[who] = append(samples[who], sample)
			// A new connection gets through once the tunnel has worked off its backlog.
			lab.Eventually(t, names[who]+" to settle", field.routes[who].Try)
		}
	}
	for who := range contenders {
		f.medians[who] = quantile(samples[who], 0.5)
		t.Logf("%-34s %-13s %.0f %s", f.title, names[who], samples[who], f.unit)
	}
}

func compareTunnels(t lab.T, o options) (tables []table) {
	figures := slices.DeleteFunc(allFigures(), func(f *figure) bool { return !o.only.MatchString(f.key) })
	idle := o.only.MatchString("idle")
	if len(figures) == 0 && !idle {
		return nil
	}
	field := newField(t)
	defer field.center.PowerOff()
	defer field.edge.PowerOff()
	// This also lets the API server finish starting.
	time.Sleep(3 * o.span)
	if idle {
		tables = append(tables, idleAgents(t, field))
	}
	if len(figures) == 0 {
		return tables
	}

	result := table{
		name: "tunnel", complete: len(figures) == len(allFigures()),
		rows: [][]string{slices.Concat([]string{"Figure"}, names[:], []string{"Postern ÷ better peer", "Target"})},
	}
	for _, f := range figures {
		f.take(t, field, o)
		row := []string{f.title + ", " + f.unit}
		for _, median := range f.medians {
			row = append(row, fmt.Sprintf("%.0f", median))
		}
		goal, met := f.goal()
		result.rows = append(result.rows, append(row, fmt.Sprintf("%.2f", f.ratio()), result.judge(f.title, goal, met)))
	}
	result.chart = chart(figures)
	return append(tables, result)
}
