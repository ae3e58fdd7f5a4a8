package relay

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// checkEvery is how often the list of servers is read, and the shortest life of a connection.
const checkEvery = 250 * time.Millisecond

// Servers are those that a node can reach.
type Servers interface {
	// Connected lists the servers that the node has a tunnel to, and the address that led to each.
	Connected() []tunnel.ServerInfo
	// TLSConfig proves the node to a server.
	TLSConfig() *tls.Config
}

// Received is a frame, and the link that it came by.
type Received struct {
	*Frame
	Link *Link
}

// A Client keeps a Link to every server, so that any two nodes share one.
type Client struct {
	// Frames must be read, or every link stalls.
	Frames chan Received
	// Changed gets a value when a link has come or gone, or has learnt an address.
	Changed chan struct{}

	servers Servers
	log     *slog.Logger
	usage   usage

	mu    sync.Mutex
	links []*Link // replaced, never changed
}

// NewClient returns a client that does nothing until Run.
func NewClient(servers Servers, log *slog.Logger) *Client {
	return &Client{Frames: make(chan Received, 4), Changed: make(chan struct{}, 1), servers: servers, log: log}
}

// Links returns the open links.
func (c *Client) Links() []*Link {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.links
}

// Run returns once ctx has ended and every link is closed.
func (c *Client) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	var held sync.Map
	for ok := true; ok; ok = background.Pause(ctx, checkEvery) {
		for _, server := range c.servers.Connected() {
			if _, running := held.LoadOrStore(server.ID, true); !running {
				work.Go(func() {
					defer held.Delete(server.ID)
					c.hold(ctx, server.ID)
				})
			}
		}
	}
}

// hold connects to a server, unless its tunnel goes first, and returns when that connection ends.
func (c *Client) hold(ctx context.Context, server string) {
	policy := retry.Policy{
		Pause: 50 * time.Millisecond, MaxPause: 2 * time.Second, Quiet: silenceLimit,
		Log: c.log.With("server", server), Warning: "Cannot connect to a server's relay; trying again",
	}
	link, _ := retry.Until(ctx, policy, func() (*Link, error) {
		for _, info := range c.servers.Connected() {
			if info.ID == server {
				return c.dial(ctx, info)
			}
		}
		return nil, nil
	})
	if link == nil {
		return
	}
	defer context.AfterFunc(ctx, link.close)()
	c.edit(func(links []*Link) []*Link { return append(links, link) })
	defer c.edit(func(links []*Link) []*Link { return slices.DeleteFunc(links, func(l *Link) bool { return l == link }) })
	err := link.run(func(f *Frame) {
		if f.Kind() == Data || f.Kind() == Discovery {
			select {
			case c.Frames <- Received{f, link}:
				return
			case <-link.done:
			}
		} else if f.Kind() == seenAt && link.noteAddress(f) {
			c.notify()
		}
		f.Release()
	})
	link.closed.Store(true)
	c.log.Debug("The connection to a server's relay has ended", "server", server, "cause", err)
}

func (c *Client) edit(change func([]*Link) []*Link) {
	c.mu.Lock()
	c.links = change(slices.Clone(c.links))
	c.mu.Unlock()
	c.notify()
}

func (c *Client) notify() {
	select {
	case c.Changed <- struct{}{}:
	default:
	}
}

func (c *Client) dial(ctx context.Context, server tunnel.ServerInfo) (link *Link, err error) {
	secured, err := supervisor.Dial(ctx, server.Address, c.servers.TLSConfig())
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = secured.Close() })()
	reader := bufio.NewReader(secured)
	link = &Link{Server: server.ID}
	if err = upgrade(secured, reader, server); err == nil {
		link.ticket, err = ticketOf(new(secured.ConnectionState()))
	}
	if err == nil {
		link.conn, err = newConn(secured, reader, &c.usage)
	}
	if err != nil {
		_ = secured.Close()
		return nil, err
	}
	link.observer, _ = netip.ParseAddrPort(server.Address)
	// For a name, take what it resolved to, unless the port shows that to be a proxy.
	if remote, ok := secured.RemoteAddr().(*net.TCPAddr); ok && !link.observer.IsValid() && strings.HasSuffix(server.Address, ":"+strconv.Itoa(remote.Port)) {
		link.observer = remote.AddrPort()
	}
	return link, nil
}

func upgrade(secured net.Conn, reader *bufio.Reader, server tunnel.ServerInfo) error {
	_ = secured.SetDeadline(time.Now().Add(silenceLimit)) // fails only once closed
	request := &http.Request{
		Method: http.MethodGet, URL: &url.URL{Host: server.Address, Path: Path},
		Header: http.Header{"Connection": {"Upgrade"}, "Upgrade": {protocol}, serverHeader: {server.ID}},
	}
	if err := request.Write(secured); err != nil {
		return err
	}
	response, err := http.ReadResponse(reader, request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		words, _ := io.ReadAll(io.LimitReader(response.Body, 200))
		return fmt.Errorf("the server answered %d: %s", response.StatusCode, plaintext.Line(strings.TrimSpace(string(words)), 200))
	}
	return nil
}

// A Link is a node's connection to one server's relay.
type Link struct {
	Server string

	*conn
	ticket   ticket
	observer netip.AddrPort // invalid if only a proxy knows the server's address
	closed   atomic.Bool
	seen     atomic.Pointer[netip.AddrPort]
}

// Send copies the packets into a queue, and never blocks.
func (l *Link) Send(kind Kind, to wgkey.ID, packets ...[]byte) { l.send(kind, to, packets...) }

// Closed reports whether the link has ended.
func (l *Link) Closed() bool { return l.closed.Load() }

// Probe returns a datagram that makes the server report its source address, and where to send it.
func (l *Link) Probe() (datagram []byte, to netip.AddrPort) { return l.ticket[:], l.observer }

// SeenAt returns this node's address as the server sees it, if it has told. The port is 0 until a probe has arrived.
func (l *Link) SeenAt() (netip.AddrPort, bool) {
	if seen := l.seen.Load(); seen != nil {
		return *seen, true
	}
	return netip.AddrPort{}, false
}

func (l *Link) noteAddress(f *Frame) (changed bool) {
	var seen netip.AddrPort
	if packets := f.AppendPackets(nil); len(packets) != 1 || seen.UnmarshalBinary(packets[0]) != nil {
		return false
	}
	old := l.seen.Swap(&seen)
	return old == nil || *old != seen
}
