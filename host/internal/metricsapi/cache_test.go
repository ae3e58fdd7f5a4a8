package metricsapi

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/routes"
)

// fleet has nodes that behave as their names say. The clock of these tests is synctest's.
func fleet(names ...string) (c *cache, nodes []*routes.Node, reads *atomic.Int32) {
	reads = new(atomic.Int32)
	for _, name := range names {
		nodes = append(nodes, &routes.Node{Name: name})
	}
	return newCache(func(ctx context.Context, node *routes.Node, _ usage) (usage, error) {
		reads.Add(1)
		switch {
		case strings.HasPrefix(node.Name, "hung"):
			<-ctx.Done()
			return nil, ctx.Err()
		case node.Name == "far":
			time.Sleep(4 * time.Second)
		}
		return usage{}, nil
	}, func(node *routes.Node) (time.Duration, error) {
		switch node.Name {
		case "cut-off":
			return 0, errCutOff
		case "far":
			return 600 * time.Millisecond, nil
		}
		return 0, nil
	}), nodes, reads
}

// ask returns how long it took, and the nodes that have usage.
func ask(c *cache, nodes []*routes.Node) string {
	began := time.Now()
	readings := c.get(context.Background(), nodes)
	got := time.Since(began).String()
	for _, node := range nodes {
		if readings[node.Name].err == nil {
			got += " " + node.Name
		}
	}
	return got
}

func TestAKubeletIsReadOnlyWhenAskedAndOnceForAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, nodes, reads := fleet("far", "unasked")
		var clients sync.WaitGroup
		for range 10 {
			clients.Go(func() {
				if got := ask(c, nodes[:1]); got != "4s far" {
					t.Error(got)
				}
			})
		}
		clients.Wait()
		if got := ask(c, nodes[:1]); got != "0s far" || reads.Load() != 1 {
			t.Errorf("%s, after %d reads", got, reads.Load())
		}
		time.Sleep(readEvery)
		ask(c, nodes[:1])
		time.Sleep(time.Hour)
		c.mu.Lock()
		defer c.mu.Unlock()
		if reads.Load() != 2 || len(c.nodes) > 0 {
			t.Errorf("an hour later there were %d reads, and %d nodes are kept", reads.Load(), len(c.nodes))
		}
	})
}

func TestALostNodeDelaysTheRestOnceAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, nodes, reads := fleet("near", "cut-off", "hung")
		if got := ask(c, nodes[:2]); got != "0s near" || reads.Load() != 1 {
			t.Errorf("beside a node that is known to be cut off: %s, after %d reads", got, reads.Load())
		}
		if got := ask(c, nodes); got != "2s near" {
			t.Errorf("beside a node that does not answer: %s", got)
		}
		for range 20 {
			if got := ask(c, nodes); got != "0s near" {
				t.Errorf("again: %s", got)
			}
			time.Sleep(7 * time.Second)
		}
		if failed := c.failures(); len(failed) != 1 || failed["hung"] == nil {
			t.Errorf("the failures are %v", failed)
		}
		time.Sleep(time.Hour)
	})
}

func TestNodesThatHangLeaveRoomForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var names []string
		for i := range 2 * maxReads {
			names = append(names, fmt.Sprint("hung-", i))
		}
		c, nodes, _ := fleet(append(names, "near")...)
		if got := ask(c, nodes); got != "4s near" && got != "6s near" {
			t.Error(got)
		}
		time.Sleep(time.Hour)
	})
}
