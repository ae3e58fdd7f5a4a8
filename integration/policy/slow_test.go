//go:build linux

package policy

import (
	"flag"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/traffic"
)

var writeFigures = flag.Bool("write", false, "have the benchmark rewrite its table in docs/performance.md")

// BenchmarkSlowModule times other dials through a real server and tunnel, while 200 dials arrive on which a module takes 90 ms.
func BenchmarkSlowModule(b *testing.B) {
	const (
		slowDials, firstSlowPort = 200, 20000
		otherDials, firstNewPort = 25, 10000
		every, target            = 40 * time.Millisecond, 100 * time.Millisecond
	)
	c := startCluster(b, nil)
	c.install(b, "slow", read(b, modulePath(b, "slow")))
	for i := range otherDials {
		go traffic.Serve(c.edge.Listen(b, c.route(firstNewPort+i).Target))
	}
	// A new destination that is asked in the midst of 200 new slow ones cannot be told from them.
	var newFailed atomic.Int32
	median := func(port func(i int) int) time.Duration {
		took := make([]time.Duration, otherDials)
		var dials sync.WaitGroup
		for i, pace := 0, time.Tick(every); i < otherDials; i++ {
			<-pace
			dials.Go(func() {
				start := time.Now()
				if err := c.route(port(i)).Try(); err != nil && port(i) == openPort {
					b.Error(err)
				} else if err != nil {
					newFailed.Add(1)
				}
				took[i] = time.Since(start)
			})
		}
		dials.Wait()
		return slices.Sorted(slices.Values(took))[otherDials/2]
	}
	seenBefore, notSeen := func(int) int { return openPort }, func(i int) int { return firstNewPort + i }

	rows := [][]string{{"Mode", "The slow dials go to", "Added to a known destination", "Added to a new one", "New ones refused, of 25"}}
	for _, mode := range []string{"monitor", "enforce"} {
		for _, ports := range []int{1, slowDials} {
			// Another timeout loads the module anew, so that it remembers nothing.
			c.configure(b, fmt.Sprintf("policies: {slow: {mode: %s, timeout: %dus}}", mode, 200_000+len(rows)))
			idle := median(seenBefore)
			var dials sync.WaitGroup
			for i := range slowDials {
				// Nothing listens there, and in enforce mode most wait in vain for an instance.
				dials.Go(func() { _ = c.route(firstSlowPort + i%ports).Try() })
			}
			var unknown time.Duration
			dials.Go(func() { unknown = median(notSeen) })
			known := median(seenBefore)
			dials.Wait()
			if s := c.list(b)["slow"]; s.BusySeconds == 0 {
				b.Fatalf("the module was not asked: %+v", s)
			}
			row := []string{mode, map[int]string{1: "one destination", slowDials: "200 destinations"}[ports]}
			for _, lost := range []time.Duration{known - idle, unknown - idle} {
				if row = append(row, fmt.Sprintf("%.0f ms", max(0, lost.Seconds()*1000))); lost > target {
					b.Errorf("%v: other dials lost %s, and the target is %s", row[:2], lost, target)
				}
			}
			rows = append(rows, append(row, fmt.Sprint(newFailed.Swap(0))))
		}
	}
	b.Log("\n" + figures.Markdown(rows))
	if *writeFigures {
		must(b, figures.Publish("slow-policy", rows))
	}
}
