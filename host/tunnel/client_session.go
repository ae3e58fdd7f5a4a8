package tunnel

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
)

var errAgentStopping = errors.New("the agent is stopping")

// agentSession is the agent's end of a session.
type agentSession struct {
	client *Client
	link   *link
	server ServerInfo
	// welcome is written under both the client's settingsMu and its mu.
	welcome welcome

	listed     chan struct{} // closed at the server's first ping
	drainAcked chan struct{} // closed when the server has answered noticeDraining
	done       chan struct{}
	list       sync.Once
	ackDrain   sync.Once
	unpinged   atomic.Int32 // heartbeats since the server's last ping

	// admitMu is held to admit a stream, so that none slips in after closing is set.
	admitMu sync.RWMutex
	closing bool
}

func newAgentSession(c *Client, server ServerInfo) *agentSession {
	return &agentSession{
		client: c, server: server,
		listed: make(chan struct{}), drainAcked: make(chan struct{}), done: make(chan struct{}),
	}
}

func (as *agentSession) serve() {
	c := as.client
	cause := as.link.serve()
	as.link.dropCarriers()
	c.update(func() { delete(c.sessions, as) })
	close(as.done)
	c.options.Log.Info("Tunnel to server closed", "server", as.server.Address, "id", as.server.ID, "cause", cause)
}

func (as *agentSession) onPing(payload string) error {
	as.unpinged.Store(0)
	as.link.control(websocket.PongMessage, []byte(payload))
	as.list.Do(func() {
		c := as.client
		c.options.Log.Info("Tunnel to server open", "server", as.server.Address, "id", as.server.ID)
		c.update(func() { c.sessions[as] = struct{}{} })
		close(as.listed)
	})
	return nil
}

func (as *agentSession) onPong(payload string) error {
	if payload == noticeDraining {
		as.ackDrain.Do(func() { close(as.drainAcked) })
	}
	return nil
}

// beat pings only if the server's pings are held up, behind an upload on a slow link for example.
func (as *agentSession) beat() {
	if as.unpinged.Add(1) > 1 {
		as.link.control(websocket.PingMessage, nil)
	}
}

// drain has the server prefer another agent of this node, and ends the session
// once it is idle or time is up. Until shortly before, it still takes dials:
// if there is no other agent, refusing them would help nobody.
func (as *agentSession) drain() {
	total := as.client.options.Drain
	ctx, cancel := context.WithTimeout(context.Background(), total)
	defer cancel()
	taking, cancelTaking := context.WithTimeout(ctx, total-total/5)
	defer cancelTaking()

	as.link.control(websocket.PingMessage, []byte(noticeDraining))
	select {
	case <-as.drainAcked:
	case <-as.done:
	case <-time.After(closeWait):
	}
	as.awaitIdle(taking)
	as.admitMu.Lock()
	as.closing = true
	as.admitMu.Unlock()
	as.awaitIdle(ctx)

	as.link.sendClose()
	select {
	case <-as.done:
	case <-time.After(closeWait):
	}
	as.link.endWithStreams(errAgentStopping)
}

func (as *agentSession) awaitIdle(ctx context.Context) {
	released := &as.client.released
	for next := released.next(); as.link.streamCount() > 0; next = released.next() {
		select {
		case <-next:
		case <-as.done:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (as *agentSession) carried(int, int) {}

// bulk is for the server to act on, which sees the same bytes.
func (as *agentSession) bulk(*Stream) {}

func (as *agentSession) released(*Stream) { as.client.released.fire() }
