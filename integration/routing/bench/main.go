//go:build linux

// Command bench measures the route index at a tenth of Kubernetes' largest
// supported size, and at all of it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/sdk"
)

const (
	heapBudget   = 256 << 20
	lookupBudget = time.Microsecond
)

type result struct {
	heap      int64
	firstList time.Duration
	lookup    time.Duration
}

func main() {
	write := flag.Bool("write", false, "rewrite the table in docs/performance.md")
	flag.Parse()
	if err := run(*write); err != nil {
		log.Fatal(err)
	}
}

func run(write bool) error {
	rows := [][]string{{"Nodes", "Pods", "Heap", "Lookup", "Time to take the first list"}}
	var missed error
	for _, nodes := range []int{500, 5000} {
		c := &madeCluster{nodes: nodes}
		r, err := measure(c)
		if err != nil {
			return err
		}
		rows = append(rows, []string{
			fmt.Sprint(nodes), fmt.Sprint(c.pods()), fmt.Sprintf("%d MiB", r.heap>>20),
			fmt.Sprintf("%d ns", r.lookup.Nanoseconds()), fmt.Sprintf("%.1f s", r.firstList.Seconds()),
		})
		if r.heap > heapBudget || r.lookup >= lookupBudget {
			missed = fmt.Errorf("a target was missed: at most %d MiB, and lookups under %v", heapBudget>>20, lookupBudget)
		}
	}
	fmt.Println(figures.Markdown(rows))
	if write {
		return errors.Join(figures.Publish("index", rows), missed)
	}
	return missed
}

func measure(c *madeCluster) (r result, err error) {
	before, began, quiet := liveHeap(), time.Now(), slog.New(slog.DiscardHandler)
	index := routes.NewIndex(quiet, routes.Networks{Cluster: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
	runner, err := controllers.NewRunner(controllers.Params{Log: quiet, Client: c.client(), Controllers: []controllers.Controller{index.Controller()}})
	if err != nil {
		return r, err
	}
	runner.Start()
	defer func() { err = errors.Join(err, runner.Stop(context.Background())) }()
	<-runner.Synced()
	r.firstList = time.Since(began)
	if want := (routes.Size{Nodes: c.nodes, Pods: c.pods(), Services: c.services(), EndpointSlices: c.services()}); index.Size() != want {
		return r, fmt.Errorf("the index holds %+v, want %+v", index.Size(), want)
	}

	c.churning.Store(true)
	began = time.Now()
	random, means := rand.New(rand.NewPCG(1, 1)), make([]time.Duration, 5)
	for i := range means {
		if means[i], err = lookUp(index, c, random); err != nil {
			return r, err
		}
	}
	if rate := float64(c.replaced.Load()) / time.Since(began).Seconds(); rate < 0.9*churnPerSecond {
		return r, fmt.Errorf("only %.0f pods a second were replaced", rate)
	}
	slices.Sort(means)
	r.lookup, r.heap = means[len(means)/2], liveHeap()-before
	return r, nil
}

// lookUp returns the mean time of a second's lookups.
func lookUp(index *routes.Index, c *madeCluster, random *rand.Rand) (time.Duration, error) {
	const batch = 1000
	asked, found, began := 0, 0, time.Now()
	for ; time.Since(began) < time.Second; asked += batch {
		for range batch {
			if m := index.Lookup(netip.AddrPortFrom(podIP(random.IntN(c.pods())), 8443)); m.Kind == sdk.KindPod && m.Node != nil {
				found++
			}
		}
	}
	// A pod that is being replaced is absent for a moment.
	if found < asked*99/100 {
		return 0, fmt.Errorf("found only %d of %d pods", found, asked)
	}
	return time.Since(began) / time.Duration(asked), nil
}

func liveHeap() int64 {
	// The second collection empties the pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
