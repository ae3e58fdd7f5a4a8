//go:build linux

// Package figures puts a benchmark's table into docs/performance.md.
package figures

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/integration/lab"
)

// Markdown returns rows, the first of which is the header, as a table.
func Markdown(rows [][]string) string {
	var lines []string
	for _, row := range rows {
		lines = append(lines, "| "+strings.Join(row, " | ")+" |")
	}
	return strings.Join(slices.Insert(lines, 1, "|---|"+strings.Repeat("--:|", len(rows[0])-1)), "\n")
}

// Publish replaces what stands between <!-- bench:NAME --> and <!-- /bench -->.
func Publish(name string, rows [][]string) error {
	path, opening, closing := filepath.Join(lab.Checkout(), "docs", "performance.md"), "<!-- bench:"+name+" -->", "<!-- /bench -->"
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), opening)
	_, after, found := strings.Cut(rest, closing)
	if !found {
		return fmt.Errorf("%s lacks %s or the %s after it", path, opening, closing)
	}
	return os.WriteFile(path, []byte(before+opening+"\n"+Markdown(rows)+"\n"+closing+after), 0o644)
}
