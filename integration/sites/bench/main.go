//go:build linux

// Command bench measures the WireGuard backend: its speed beside stock wireguard-go, and what known peers cost.
package main

import (
	"flag"
	"fmt"
	"strings"
	"time"

	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/lab"
)

const wireGuard = "--flannel-backend=wireguard-native"

var stock = lab.GoProgram(".", "golang.zx2c4.com/wireguard")

func main() {
	write := flag.Bool("write", false, "put the tables into docs/performance.md")
	only := flag.String("only", "", "measure only `sites-speed` or sites-memory")
	rounds := flag.Int("rounds", 5, "how often each speed is measured")
	length := flag.Duration("length", 3*time.Second, "the length of each transfer")
	flag.Parse()
	lab.Program(func(t lab.T) {
		for _, table := range []struct {
			name    string
			measure func() [][]string
		}{
			{"sites-speed", func() [][]string { return speed(t, *rounds, *length) }},
			{"sites-memory", func() [][]string { return memory(t) }},
		} {
			if *only != "" && *only != table.name {
				continue
			}
			rows := table.measure()
			fmt.Printf("%s\n\n", figures.Markdown(rows))
			if *write {
				check(t, figures.Publish(table.name, rows))
			}
		}
	}, lab.NodeTools, stock)
}

func check(t lab.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// waitPath repeats postern ping until it names a path with these words.
func waitPath(t lab.T, from, to *lab.Host, words string) {
	lab.Eventually(t, words+" from "+from.Name+" to "+to.Name, func() error {
		if result := from.Postern(t, "ping", to.Name, "--count=1"); !strings.Contains(result.Stdout, words) {
			return fmt.Errorf("ping says: %s", result.Output())
		}
		return nil
	})
}
