//go:build linux

// Command bench measures the policy chain. `make bench-policy` runs it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/cases"
	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/lab"
)

const (
	runs = 5
	span = 250 * time.Millisecond
)

const gatewaySettings = `{"sites":[{"name":"lab","networks":["192.168.50.0/24"]}]}`

// A table has its place in docs/performance.md.
type table struct {
	name   string
	rows   [][]string
	missed bool
}

// judge returns the text of a Target cell.
func (t *table) judge(goal string, met bool) string {
	if met {
		return goal
	}
	t.missed = true
	return goal + " (**missed**)"
}

func main() {
	write := flag.Bool("write", false, "rewrite the tables in docs/performance.md")
	flag.Parse()
	if err := run(*write); err != nil {
		log.Fatal(err)
	}
}

func run(write bool) error {
	scratch, err := os.MkdirTemp("", "policy-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	for _, measure := range []func(string) (table, error){compareWithRelease, measureLimits} {
		result, measureErr := measure(scratch)
		if measureErr != nil {
			return measureErr
		}
		fmt.Printf("%s\n\n", figures.Markdown(result.rows))
		if write {
			err = errors.Join(err, figures.Publish(result.name, result.rows))
		}
		if result.missed {
			err = errors.Join(err, errors.New("a target was missed"))
		}
	}
	return err
}

func measureLimits(scratch string) (table, error) {
	cfg := config.Config{Egress: config.Egress{EgressSelectorMode: config.ModePod, PluginsDir: filepath.Join(scratch, "plugins")}}
	live := config.NewLive(&cfg)
	chain := policy.New(live, filepath.Join(scratch, "cache"), slog.New(slog.DiscardHandler))
	defer chain.Close()
	chain.Reload()

	var p99, scaling []float64
	for range runs {
		timing, err := cases.Measure(span, decider(chain))
		if err != nil {
			return table{}, err
		}
		p99, scaling = append(p99, timing.P99), append(scaling, rate(chain, 2)/rate(chain, 1))
	}

	next, options := cfg, config.DefaultPolicy()
	options.Settings = []byte(gatewaySettings)
	next.Policies = map[string]config.Policy{"site-gateway": options}
	err := errors.Join(os.Mkdir(cfg.PluginsDir, 0o755),
		os.Symlink(filepath.Join(lab.Checkout(), "plugins", "site-gateway.wasm"), filepath.Join(cfg.PluginsDir, "site-gateway.wasm")))
	start := time.Now()
	live.Apply(&next)
	loading := time.Since(start)

	result := table{name: "policy"}
	result.rows = [][]string{
		{"Figure", "Measured", "Target"},
		{"A built-in decision, p99", fmt.Sprintf("%.1f µs", median(p99)), result.judge("at most 100 µs", median(p99) <= 100)},
		{"Rate on two cores, against one", fmt.Sprintf("%.1f×", median(scaling)), result.judge("at least 1.6×", median(scaling) >= 1.6)},
		{"Loading a new module in Go, with settings", fmt.Sprintf("%.1f s", loading.Seconds()), result.judge("at most 5 s", loading <= 5*time.Second)},
	}
	return result, errors.Join(err, decider(chain)())
}

func decider(chain *policy.Chain) func() error {
	request := cases.Typical()
	return func() error {
		if verdict := chain.Decide(request); verdict.Module != "builtin/pod" || verdict.Node != request.Node.Name {
			return fmt.Errorf("%s answered %s; run make plugins", verdict.Module, verdict.Decision)
		}
		return nil
	}
}

// rate returns the decisions a second with one caller on each of so many cores.
func rate(chain *policy.Chain, cores int) float64 {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(cores))
	var total atomic.Int64
	var callers sync.WaitGroup
	start := time.Now()
	for range cores {
		callers.Go(func() {
			decide, n := decider(chain), int64(0)
			for ; time.Since(start) < span; n++ {
				if err := decide(); err != nil {
					log.Fatal(err)
				}
			}
			total.Add(n)
		})
	}
	callers.Wait()
	return float64(total.Load()) / time.Since(start).Seconds()
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
