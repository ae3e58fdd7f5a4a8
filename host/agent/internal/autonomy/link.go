package autonomy

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
)

const (
	// slowAfter is how long a request goes unanswered before the link is checked.
	slowAfter = 3 * time.Second
	// offlineAfter is how long that check must fail. It outlasts a move to another server.
	offlineAfter = 15 * time.Second
)

type phase int

const (
	// starting lasts until the first check has ended. Requests wait for it.
	starting phase = iota
	online
	offline
	// catchingUp is online, except that Services and DNS stay as they were offline.
	catchingUp
)

// A period is a time in one phase.
type period struct {
	phase phase
	// ctx ends with the period.
	ctx context.Context
	// connected ends when the node goes offline, and has ended while it is.
	connected context.Context
	// since is when the node went offline.
	since time.Time
}

// A link knows whether the API answers. It sends nothing while requests are answered in time.
type link struct {
	doubts chan struct{}

	mu              sync.Mutex // guards the rest
	now             period
	end, disconnect context.CancelFunc
	// checked is closed once a check that has yet to begin has ended.
	checked chan struct{}
}

func newLink() *link {
	l := &link{doubts: make(chan struct{}, 1), checked: make(chan struct{})}
	l.now.ctx, l.end = context.WithCancel(context.Background())
	l.now.connected, l.disconnect = context.WithCancel(context.Background())
	return l
}

func (l *link) current() period {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.now
}

func (l *link) enter(next phase, since time.Time) period {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.end()
	if next == offline {
		defer l.disconnect()
	} else if l.now.phase == offline {
		l.now.connected, l.disconnect = context.WithCancel(context.Background())
	}
	l.now.phase, l.now.since = next, since
	l.now.ctx, l.end = context.WithCancel(context.Background())
	return l.now
}

// doubt asks for a check, and returns a channel that is closed after it.
func (l *link) doubt() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	background.Wake(l.doubts)
	return l.checked
}

func (l *link) beginCheck() (done func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	checked := l.checked
	l.checked = make(chan struct{})
	return func() { close(checked) }
}

// AwaitOnline implements offlineapi.Cache.
func (p *Proxy) AwaitOnline(ctx context.Context) {
	for now := p.link.current(); ctx.Err() == nil && (now.phase == starting || now.phase == offline); now = p.link.current() {
		select {
		case <-now.ctx.Done():
		case <-ctx.Done():
		}
	}
}

// followLink moves through the phases until ctx ends.
func (p *Proxy) followLink(ctx context.Context) {
	var catching sync.WaitGroup
	defer catching.Wait()
	cause := p.probe(ctx)
	for ctx.Err() == nil {
		if cause != nil {
			since := p.offlineSince()
			p.freezeView(false)
			p.link.enter(offline, since)
			p.upstream.dialer.CloseAll()
			p.log.Warn("No API server answers; the node runs from its offline cache", "since", since, "error", cause)
			if retry.Do(ctx, retry.Policy{Pause: time.Second, MaxPause: 4 * time.Second}, func() error { return p.probe(ctx) }) != nil {
				return
			}
			p.log.Info("An API server answers again; catching up", "offline_for", time.Since(since).Round(time.Second))
		}
		_ = os.Remove(p.sinceFile)
		connected, disconnect := context.WithCancel(ctx)
		if cause == nil {
			p.link.enter(online, time.Time{})
		} else {
			p.freezeView(true)
			p.link.enter(catchingUp, time.Time{})
			catching.Go(func() { p.catchUp(connected) })
		}
		catching.Go(func() { p.sweepWhile(connected) })
		cause = p.awaitLoss(ctx)
		disconnect()
		catching.Wait()
	}
}

func (p *Proxy) awaitLoss(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-p.link.doubts:
		}
		done := p.link.beginCheck()
		check, cancel := context.WithTimeout(ctx, offlineAfter)
		var last error
		_ = retry.Do(check, retry.Policy{Pause: time.Second}, func() error {
			last = p.probe(check)
			return last
		})
		cancel()
		if last != nil {
			return last // those who wait for the check see the node go offline
		}
		done()
	}
}

// probe reads the node's Lease, which is small and takes a working datastore. A refusal is an answer.
func (p *Proxy) probe(ctx context.Context) error {
	status, err := p.statusOf(ctx, "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/"+p.node)
	if err == nil && status >= http.StatusInternalServerError {
		return fmt.Errorf("the API server answers %d %s", status, http.StatusText(status))
	}
	return err
}

func (p *Proxy) statusOf(ctx context.Context, path string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, offlineAfter)
	defer cancel()
	response, err := p.send(ctx, newRequest(apicache.Kubelet, http.MethodGet, url.URL{Path: path}, http.Header{}, nil))
	if err != nil {
		return 0, err
	}
	return response.StatusCode, response.Body.Close()
}

// offlineSince is kept on disk, so that a reboot does not reset it.
func (p *Proxy) offlineSince() (since time.Time) {
	if text, err := os.ReadFile(p.sinceFile); err == nil && since.UnmarshalText(text) == nil {
		return since
	}
	since = time.Now().Truncate(time.Second)
	_ = atomicfile.Write(p.sinceFile, []byte(since.Format(time.RFC3339)), 0o600) // the cache reports a disk's faults
	return since
}
