package tunnel

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

var (
	errAgentStopping = errors.New("the agent is stopping")
	errNotResumed    = errors.New("the server no longer has the session")
)

// agentSession is the agent's end of a session.
type agentSession struct {
	client   *Client
	link     *link
	serverID string
	address  atomic.Pointer[string] // the one that was last dialled
	secret   string                 // names the session in a resumeRequest; empty if it cannot resume
	attempt  uint64                 // of the last such request; guarded by the client's mu
	listMu   sync.Mutex             // orders the changes of whether the session is listed
	pinged   bool                   // the server has listed it; guarded by listMu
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
	as := &agentSession{
		client: c, serverID: server.ID,
		listed: make(chan struct{}), drainAcked: make(chan struct{}), done: make(chan struct{}),
	}
	as.address.Store(&server.Address)
	as.link = newLink(&c.limits, as)
	return as
}

func (as *agentSession) server() ServerInfo {
	return ServerInfo{ID: as.serverID, Address: *as.address.Load()}
}

func (as *agentSession) serve() {
	c := as.client
	cause := as.link.serve()
	streams := as.link.streamCount()
	as.link.dropCarriers()
	c.mu.Lock()
	if c.resumable[as.serverID] == as {
		delete(c.resumable, as.serverID)
	}
	c.mu.Unlock()
	as.connectionChanged()
	close(as.done)
	if streams > 0 && (errors.Is(cause, resume.ErrExpired) || errors.Is(cause, errNotResumed)) {
		c.options.Log.Warn("Tunnel to server was not resumed, so its streams are cut", "id", as.serverID, "streams", streams, "cause", cause)
	}
}

// connectionChanged lists the session while it has a connection on which the server sends it dials.
func (as *agentSession) connectionChanged() {
	as.listMu.Lock()
	defer as.listMu.Unlock()
	c, r := as.client, as.link.resumable
	cause := as.link.ended()
	up := cause == nil && as.pinged
	if r != nil && cause == nil {
		var state resume.State
		if state, cause = r.State(); cause != nil && !as.pinged {
			as.link.end(cause) // it has nothing to resume, and its handshake is waiting
		}
		up = up && state == resume.Up
	}
	c.mu.Lock()
	_, listed := c.sessions[as]
	c.mu.Unlock()
	switch {
	case up && !listed:
		c.options.Log.Info("Tunnel to server open", "server", as.server().Address, "id", as.serverID)
		c.update(func() { c.sessions[as] = struct{}{} })
	case !up && listed:
		// Whatever broke the session's connection has most likely broken theirs.
		for _, lane := range r.allLanes() {
			lane.conn.Disconnect(cause)
		}
		c.update(func() { delete(c.sessions, as) })
		c.options.Log.Info("Tunnel to server closed", "server", as.server().Address, "id", as.serverID, "cause", cause)
	}
}

func (as *agentSession) heartbeatAnswered(time.Duration) {}

func (as *agentSession) onPing(payload string) error {
	as.unpinged.Store(0)
	as.link.control(websocket.PongMessage, []byte(payload))
	as.list.Do(func() {
		as.listMu.Lock()
		as.pinged = true
		as.listMu.Unlock()
		as.connectionChanged()
		close(as.listed)
	})
	return nil
}

func (as *agentSession) onPong(payload string) error {
	if payload == noticeDraining {
		as.ackDrain.Do(func() { close(as.drainAcked) })
	} else if as.link.resumable != nil {
		as.link.resumable.onPong(payload)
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
	// An agent that is stopping dials no server, so a session that loses its connection is over.
	go func() {
		for changed := as.client.changed.next(); !as.link.suspended(); changed = as.client.changed.next() {
			select {
			case <-changed:
			case <-as.done:
				return
			}
		}
		as.link.endWithStreams(errAgentStopping)
	}()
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
