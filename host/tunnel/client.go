package tunnel

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// DefaultDrain lets a webhook call that has just begun run to its default time-out.
const DefaultDrain = 10 * time.Second

// ClientOptions configures an agent's end of the tunnels.
type ClientOptions struct {
	// Seeds are host:port addresses that lead to any server, such as a balancer's.
	Seeds []string
	// Known are the servers of an earlier run, tried until one announces the current list.
	Known []ServerInfo
	// TLS and Header are asked at each connection, so that credentials may change. Header may be nil.
	TLS    func() *tls.Config
	Header func() http.Header
	// Dial authorizes and dials a target. An error that wraps ErrRefused is a refusal.
	// It should return the bare *net.TCPConn, which takes the fastest path.
	Dial func(context.Context, Target) (net.Conn, error)
	// OnSettings gets a server's settings before any of its dials, and at each change. Calls do not overlap. May be nil.
	OnSettings func(Settings)
	// OnRejected is told when a server does not accept the credentials. The client tries again. May be nil.
	OnRejected func(error)
	// Drain is how long open streams get once Run's context ends. 0 means DefaultDrain.
	Drain time.Duration
	// ResumeTimeout, if set, shortens the time for which a server lets streams wait for a new connection.
	ResumeTimeout *time.Duration
	Log           *slog.Logger
}

// Client holds one session to each server, and dials what they ask for.
type Client struct {
	options  ClientOptions
	limits   limits
	instance string
	changed  signal
	released signal // a stream has ended
	// handshaking makes handshakes take turns, so that two addresses of one server yield one session.
	handshaking    chan struct{}
	settingsMu     sync.Mutex // keeps OnSettings calls apart
	serving        sync.WaitGroup
	unacknowledged resume.Budget

	mu        sync.Mutex
	sessions  map[*agentSession]struct{} // those that a server sends dials to
	resumable map[string]*agentSession   // by server ID, with a connection or without
	wanted    []ServerInfo
}

// NewClient returns a client that does nothing until Run.
func NewClient(options ClientOptions) *Client {
	options.Drain = cmp.Or(options.Drain, DefaultDrain)
	options.Log = cmp.Or(options.Log, slog.Default())
	return &Client{
		options: options, limits: defaultLimits(), instance: rand.Text(), handshaking: make(chan struct{}, 1),
		sessions: map[*agentSession]struct{}{}, resumable: map[string]*agentSession{}, wanted: slices.Clone(options.Known),
	}
}

// Run connects and reconnects until ctx ends, then drains and returns. Dial must keep working until then.
func (c *Client) Run(ctx context.Context) {
	var connecting sync.WaitGroup
	stops := map[string]context.CancelFunc{}
	for ctx.Err() == nil {
		changed, addresses := c.changed.next(), c.addresses()
		for address, stop := range stops {
			if !addresses[address] {
				stop()
				delete(stops, address)
			}
		}
		for address := range addresses {
			if stops[address] == nil {
				ctx, stop := context.WithCancel(ctx)
				stops[address] = stop
				connecting.Go(func() { c.keepConnected(ctx, address) })
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	connecting.Wait()

	var draining sync.WaitGroup
	c.mu.Lock()
	sessions := maps.Clone(c.sessions)
	for _, session := range c.resumable {
		sessions[session] = struct{}{}
	}
	c.mu.Unlock()
	for session := range sessions {
		draining.Go(session.drain)
	}
	draining.Wait()
	c.serving.Wait()
}

// Connected lists the servers with a session, by ID. Address is the one that was dialled.
func (c *Client) Connected() []ServerInfo {
	var servers []ServerInfo
	for _, session := range c.allSessions() {
		servers = append(servers, session.server())
	}
	slices.SortFunc(servers, func(a, b ServerInfo) int { return strings.Compare(a.ID, b.ID) })
	return servers
}

// AwaitSession returns true once a server would send dials here, or false when ctx ends first.
func (c *Client) AwaitSession(ctx context.Context) bool {
	for changed := c.Changed(); len(c.Connected()) == 0; changed = c.Changed() {
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Changed returns a channel that is closed when Connected may next have changed. Take a new one each time.
func (c *Client) Changed() <-chan struct{} { return c.changed.next() }

func (c *Client) allSessions() []*agentSession {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.sessions))
}

func (c *Client) addresses() map[string]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	addresses := map[string]bool{}
	for _, seed := range c.options.Seeds {
		addresses[seed] = true
	}
	for _, server := range c.wanted {
		if server.Address != "" {
			addresses[server.Address] = true
		}
	}
	return addresses
}

// needs reports whether dialling address could reach a server that has no session.
func (c *Client) needs(address string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	have := map[string]bool{}
	for session := range c.sessions {
		have[session.serverID] = true
	}
	seed := slices.Contains(c.options.Seeds, address)
	return len(have) == 0 || slices.ContainsFunc(c.wanted, func(server ServerInfo) bool {
		return !have[server.ID] && (seed || server.Address == address)
	})
}

// update changes the sessions or their settings. The servers to hold sessions to
// are those that any connected server lists; with none connected, the last list is kept.
func (c *Client) update(change func()) {
	c.mu.Lock()
	change()
	var wanted []ServerInfo
	for session := range c.sessions {
		for _, server := range session.welcome.Settings.Servers {
			if !slices.Contains(wanted, server) {
				wanted = append(wanted, server)
			}
		}
	}
	if len(wanted) > 0 {
		c.wanted = wanted
	}
	c.mu.Unlock()
	c.changed.fire()
}

// apply takes a server's settings, unless newer ones have overtaken them.
func (c *Client) apply(session *agentSession, news welcome) {
	c.settingsMu.Lock()
	defer c.settingsMu.Unlock()
	if news.Generation <= session.welcome.Generation {
		return
	}
	if c.options.OnSettings != nil {
		c.options.OnSettings(news.Settings)
	}
	c.update(func() { session.welcome = news })
}
