//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/lab"
)

// A table is a result, and has its place in docs/performance.md between two marks.
type table struct {
	name     string
	rows     [][]string // the first is the header
	chart    string     // SVG for docs/NAME.svg; may be empty
	complete bool       // no row was left out, so it may be published
	missed   []string
}

// judge returns the text of a Target cell.
func (t *table) judge(title, goal string, met bool) string {
	if met {
		return goal
	}
	t.missed = append(t.missed, title)
	return goal + " (**missed**)"
}

func (t *table) publish() error {
	if t.chart != "" {
		if err := os.WriteFile(filepath.Join(lab.Checkout(), "docs", t.name+".svg"), []byte(t.chart), 0o644); err != nil {
			return err
		}
	}
	return figures.Publish(t.name, t.rows)
}

// chart draws a small panel of bars for each figure: throughputs on the left, times on the right.
func chart(all []*figure) string {
	const (
		margin, panelWidth, panelHeight = 20, 430, 100
		labelWidth, barWidth, barStep   = 92, 250, 21
	)
	colours := [contenders]string{"#0969da", "#8c959f", "#8c959f"}
	var body strings.Builder
	var rows [2]int
	for _, f := range all {
		column, hint := 1, "lower is better"
		if f.moreIsBetter() {
			column, hint = 0, "higher is better"
		}
		fmt.Fprintf(&body, `<g transform="translate(%d %d)">`+"\n", margin+column*panelWidth, margin+rows[column]*panelHeight)
		rows[column]++
		fmt.Fprintf(&body, `<text y="12"><tspan font-weight="bold">%s</tspan><tspan dx="8" fill="#59636e" font-size="11">%s, %s</tspan></text>`+"\n", f.title, f.unit, hint)
		for who, value := range f.medians {
			y, length := 22+who*barStep, max(1, barWidth*value/slices.Max(f.medians[:]))
			fmt.Fprintf(&body, `<text y="%d">%s</text><rect x="%d" y="%d" width="%.0f" height="15" fill="%s"/><text x="%.0f" y="%d">%.0f</text>`+"\n",
				y+12, names[who], labelWidth, y, length, colours[who], labelWidth+length+6, y+12, value)
		}
		body.WriteString("</g>\n")
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" fill="#1f2328" role="img">
<title>Postern's tunnel beside Konnectivity and remotedialer</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, 2*margin+2*panelWidth, margin+max(rows[0], rows[1])*panelHeight+margin/2, body.String())
}
