package metricsapi

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/postern-project/postern/host/routes"
)

const (
	// readEvery is the least time between two reads of one kubelet, which samples no faster.
	readEvery = 15 * time.Second
	// serveFor is how long a reading stands in for a node that does not answer.
	serveFor = time.Minute
	// keepFor is how long it is good as the first of a pair. It covers an autoscaler that asks every two minutes.
	keepFor     = 150 * time.Second
	readTimeout = 20 * time.Second
	// A client waits for a node this long, plus the round trips of a first read, and for all of them maxWait.
	nodeWait   = 2 * time.Second
	roundTrips = 6
	maxWait    = 10 * time.Second
	// maxReads bounds the reads under way that are not overdue.
	maxReads = 256
)

var (
	errSilent  = errors.New("its kubelet has stopped reporting")
	errCutOff  = errors.New("its agent is not connected to this server, or its heartbeat is overdue")
	errOverdue = errors.New("its kubelet has not answered yet")
)

// A reading is a node's usage, or else why there is none.
type reading struct {
	usage usage
	err   error
}

// cache reads a kubelet when a client asks about it, and shares the result.
type cache struct {
	read func(ctx context.Context, node *routes.Node, before usage) (usage, error)
	// link returns the round trip to a node, or why it is no use to ask it.
	link  func(*routes.Node) (time.Duration, error)
	slots chan struct{}

	mu    sync.Mutex // guards nodes and all in it
	nodes map[string]*entry
}

type entry struct {
	usage    usage
	readAt   time.Time
	failure  error // of the last read
	began    time.Time
	underWay bool
	// settled is closed once the last read has ended or is overdue.
	settled chan struct{}
}

func (e *entry) within(age time.Duration) usage {
	if time.Since(e.readAt) > age {
		return nil
	}
	return e.usage
}

func newCache(read func(context.Context, *routes.Node, usage) (usage, error), link func(*routes.Node) (time.Duration, error)) *cache {
	return &cache{read: read, link: link, slots: make(chan struct{}, maxReads), nodes: map[string]*entry{}}
}

// get has a reading for each of the nodes. It waits for one that failed last time only if there is no other.
func (c *cache) get(ctx context.Context, nodes []*routes.Node) map[string]reading {
	readings := make(map[string]reading, len(nodes))
	var working, failing []<-chan struct{}
	for _, node := range nodes {
		roundTrip, err := c.link(node)
		if err != nil {
			readings[node.Name] = reading{err: err}
		} else if settled, failed := c.refresh(node, nodeWait+roundTrips*roundTrip); failed {
			failing = append(failing, settled)
		} else {
			working = append(working, settled)
		}
	}
	if len(working) == 0 {
		working = failing
	}
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for _, settled := range working {
		select {
		case <-settled:
		case <-ctx.Done():
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, node := range nodes {
		switch e := c.nodes[node.Name]; {
		case readings[node.Name].err != nil:
		case e != nil && e.within(serveFor) != nil:
			readings[node.Name] = reading{usage: e.usage}
		case e != nil && e.failure != nil:
			readings[node.Name] = reading{err: e.failure}
		default:
			readings[node.Name] = reading{err: errOverdue}
		}
	}
	return readings
}

// refresh starts a read if one is due.
func (c *cache) refresh(node *routes.Node, wait time.Duration) (settled <-chan struct{}, failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.nodes[node.Name]
	if e == nil {
		e = &entry{}
		c.nodes[node.Name] = e
	}
	if !e.underWay && time.Since(e.began) >= readEvery {
		e.began, e.underWay, e.settled = time.Now(), true, make(chan struct{})
		go c.fill(node, e, e.within(keepFor), e.settled, wait)
	}
	return e.settled, e.failure != nil
}

// fill outlives the client that caused it, so that a slow node is there for the next.
func (c *cache) fill(node *routes.Node, e *entry, before usage, settled chan struct{}, wait time.Duration) {
	c.slots <- struct{}{}
	settle := sync.OnceFunc(func() {
		<-c.slots
		close(settled)
	})
	defer settle()
	defer time.AfterFunc(wait, settle).Stop()
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	defer cancel()
	now, err := c.read(ctx, node, before)

	c.mu.Lock()
	defer c.mu.Unlock()
	if e.underWay, e.failure = false, err; err == nil {
		e.usage, e.readAt = now, time.Now()
	}
	time.AfterFunc(keepFor, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if e.settled == settled {
			delete(c.nodes, node.Name)
		}
	})
}

// failures has the nodes whose last read failed, of those that were asked about lately.
func (c *cache) failures() map[string]error {
	c.mu.Lock()
	defer c.mu.Unlock()
	failed := map[string]error{}
	for name, e := range c.nodes {
		if e.failure != nil {
			failed[name] = e.failure
		}
	}
	return failed
}
