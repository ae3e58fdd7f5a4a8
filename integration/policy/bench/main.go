//go:build linux

// Command bench measures the policy chain. `make bench-policy` runs it.
package main

import (
	"cmp"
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
	span = 500 * time.Millisecond
)

// Each example looks at the request and passes it, so the whole chain runs.
var exampleSettings = map[string]string{
	"allow-list":     `{"rules":[{"namespaces":["kube-system"]},{"labels":{"app.kubernetes.io/name":"webhook"},"namespaces":["default"],"ports":[8443]}]}`,
	"metadata-guard": `{}`,
	"site-gateway":   `{"sites":[{"name":"lab","networks":["192.168.50.0/24"]}]}`,
}

func main() {
	write := flag.Bool("write", false, "rewrite the table in docs/performance.md")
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
	builtin, _, builtinErr := load(filepath.Join(scratch, "none"))
	three, _, threeErr := load(filepath.Join(scratch, "three"), "allow-list", "metadata-guard")
	one, loading, oneErr := load(filepath.Join(scratch, "one"), "site-gateway")
	if err := errors.Join(builtinErr, threeErr, oneErr); err != nil {
		return err
	}
	one.Close()

	var mean, p99, chain, scaling []float64
	for range runs {
		alone, aloneErr := cases.Measure(span, decider(builtin))
		chained, chainedErr := cases.Measure(span, decider(three))
		if err := cmp.Or(aloneErr, chainedErr); err != nil {
			return err
		}
		mean, p99, chain = append(mean, alone.Mean), append(p99, alone.P99), append(chain, chained.Mean)
		scaling = append(scaling, rate(builtin, 2)/rate(builtin, 1))
	}

	rows, missed := [][]string{{"Figure", "Measured", "Target"}}, false
	for _, f := range []struct {
		title, unit   string
		value, target float64
		atLeast       bool
	}{
		{"A built-in decision, mean", " µs", median(mean), 10, false},
		{"A built-in decision, p99", " µs", median(p99), 100, false},
		{"A chain of three, mean", " µs", median(chain), 30, false},
		{"Rate on two cores, against one", "×", median(scaling), 1.6, true},
		{"Loading a new module in Go, with settings", " s", loading.Seconds(), 5, false},
	} {
		goal, met := fmt.Sprintf("at most %g%s", f.target, f.unit), f.value <= f.target
		if f.atLeast {
			goal, met = fmt.Sprintf("at least %g%s", f.target, f.unit), f.value >= f.target
		}
		if !met {
			goal, missed = goal+" (**missed**)", true
		}
		rows = append(rows, []string{f.title, fmt.Sprintf("%.1f%s", f.value, f.unit), goal})
	}
	fmt.Println(figures.Markdown(rows))
	if write {
		err = figures.Publish("policy", rows)
	}
	if missed {
		err = errors.Join(err, errors.New("a target was missed"))
	}
	return err
}

// load returns a chain of the examples and the pod module, and how long the examples took to load.
func load(dir string, examples ...string) (*policy.Chain, time.Duration, error) {
	cfg := config.Config{Egress: config.Egress{EgressSelectorMode: config.ModePod, PluginsDir: dir}}
	live := config.NewLive(&cfg)
	chain := policy.New(live, dir+".cache", slog.New(slog.DiscardHandler))
	chain.Reload()

	next := cfg
	next.Policies = map[string]config.Policy{}
	err := os.Mkdir(dir, 0o755)
	for _, name := range examples {
		options := config.DefaultPolicy()
		options.Settings = []byte(exampleSettings[name])
		next.Policies[name] = options
		err = errors.Join(err, os.Symlink(filepath.Join(lab.Checkout(), "plugins", name+".wasm"), filepath.Join(dir, name+".wasm")))
	}
	start := time.Now()
	live.Apply(&next)
	return chain, time.Since(start), errors.Join(err, decider(chain)())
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
