package share

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	// scanEvery bounds how often agents that connect en masse cost a pass over all of them.
	scanEvery = 250 * time.Millisecond
	// What one node may ask of a server.
	requestsPerSecond, requestsAtOnce = 50, 500
)

// Nodes knows the nodes that have joined. *join.Registry is one.
type Nodes interface {
	Description(name string) (nodeinfo.Description, bool)
	IsServer(name string) bool
}

// A Tracker is a server's knowledge of which node has which content. It stores nothing.
type Tracker struct {
	agents *tunnel.Server
	nodes  Nodes
	port   uint16
	log    *slog.Logger

	mu      sync.Mutex
	members map[string]*member
}

// A member is a node for as long as one session of its tunnel lasts.
type member struct {
	name     string
	key      key
	since    time.Time
	requests *rate.Limiter
	alive    context.Context
	end      context.CancelFunc

	// Tracker.mu guards the rest.
	server    bool
	address   netip.AddrPort // on its LAN
	place     place
	inventory *inventory // nil while it shares nothing
	heard     time.Time  // when inventory came
	// downloads says since when it has asked for each blob.
	downloads map[key]time.Time
}

// NewTracker returns a Tracker of the nodes that agents connects, which serve their neighbours on port.
func NewTracker(agents *tunnel.Server, nodes Nodes, port uint16, log *slog.Logger) *Tracker {
	return &Tracker{agents: agents, nodes: nodes, port: port, log: log, members: map[string]*member{}}
}

// Run follows every connected node until ctx ends.
func (t *Tracker) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	for ok := true; ok; ok = background.Pause(ctx, scanEvery) {
		changed := t.agents.Changed()
		for _, m := range t.scan(ctx) {
			work.Go(func() { t.follow(m) })
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// scan makes the members those that are connected, and returns the new ones.
func (t *Tracker) scan(ctx context.Context) (added []*member) {
	agents := t.agents.Agents()
	t.mu.Lock()
	defer t.mu.Unlock()
	gone := t.members
	t.members = make(map[string]*member, len(agents))
	for _, agent := range agents {
		if m := gone[agent.Node]; m != nil && m.since.Equal(agent.Since) {
			t.members[agent.Node] = m
			delete(gone, agent.Node)
			continue
		}
		m := newMember(ctx, agent)
		t.members[agent.Node], added = m, append(added, m)
	}
	for _, m := range gone {
		m.end()
	}
	return added
}

func newMember(ctx context.Context, agent tunnel.AgentInfo) *member {
	m := &member{name: agent.Node, key: keyOf(agent.Node), since: agent.Since, requests: rate.NewLimiter(requestsPerSecond, requestsAtOnce)}
	m.alive, m.end = context.WithCancel(ctx)
	from, _ := netip.ParseAddrPort(agent.Address)
	m.place.seenAt = from.Addr().Unmap()
	return m
}

// follow keeps a member's inventory. A node that shares nothing, or is too old to, refuses the first dial.
func (t *Tracker) follow(m *member) {
	policy := retry.Policy{Pause: 250 * time.Millisecond, MaxPause: 30 * time.Second, Final: func(err error) bool { return errors.Is(err, tunnel.ErrRefused) }}
	var version string
	for ok := true; ok; ok = background.Pause(m.alive, time.Second) {
		v, err := retry.Until(m.alive, policy, func() (*inventory, error) {
			v, err := t.nextInventory(m, version)
			if t.note(m, v); err != nil {
				version = ""
				t.log.Debug("A node shares no images now", "node", m.name, "cause", err)
			}
			return v, err
		})
		if err != nil {
			return
		}
		version = v.Version
	}
}

func (t *Tracker) nextInventory(m *member, since string) (*inventory, error) {
	response, err := t.ask(m.alive, m.name, inventoryPath+"?since="+url.QueryEscape(since), nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return readInventory(response.Body)
}

// note also reads the node's record anew, which may have reached this server later than its session.
func (t *Tracker) note(m *member, v *inventory) {
	description, _ := t.nodes.Description(m.name)
	server := t.nodes.IsServer(m.name)
	t.mu.Lock()
	defer t.mu.Unlock()
	m.inventory, m.heard, m.server = v, time.Now(), server
	m.place.routed = server || slices.Contains(description.InternalIPs, m.place.seenAt)
	if v != nil && len(description.InternalIPs) > 0 {
		m.place.router, m.address = v.Router, netip.AddrPortFrom(description.InternalIPs[0], t.port)
	}
}

// ask sends one request to a node's Holder. An answer other than 2xx is a *join.Refusal.
func (t *Tracker) ask(ctx context.Context, node, path string, header http.Header) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+Service+path, nil)
	if err != nil {
		return nil, err
	}
	request.Header = header
	stream, err := t.agents.Dial(ctx, node, tunnel.Target{Address: Service})
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	hangUp := func() {
		stop()
		_ = stream.Close()
	}
	var response *http.Response
	head := &io.LimitedReader{R: stream, N: 16 << 10}
	if err = request.Write(stream); err == nil {
		response, err = http.ReadResponse(bufio.NewReader(head), request)
	}
	if err != nil {
		hangUp()
		return nil, err
	}
	head.N = math.MaxInt64
	response.Body = closing{response.Body, hangUp}
	if err := join.Check(response); err != nil {
		return nil, err
	}
	return response, nil
}

// closing is a body whose Close ends its connection, and does not first read on.
type closing struct {
	io.Reader
	hangUp func()
}

func (c closing) Close() error {
	c.hangUp()
	return nil
}
