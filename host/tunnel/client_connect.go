package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"github.com/gorilla/websocket"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/version"
)

const (
	handshakeTimeout = 15 * time.Second
	// greetingWait is how long a handshake waits its turn behind one that hangs.
	greetingWait = 2 * time.Second

	shortestPause = 100 * time.Millisecond
	// longestPause keeps an agent's return within seconds of its server's or its link's.
	longestPause = 2 * time.Second
	// longestSearchPause applies while an address leads only to servers that have a session already.
	longestSearchPause = 15 * time.Second
	// steadyAfter is the age below which a session's end counts as a flap.
	steadyAfter   = 5 * time.Second
	complainEvery = 30 * time.Second
)

// declined is a server's answer other than 101.
type declined struct {
	status int
	words  string
}

func (d *declined) Error() string {
	return fmt.Sprintf("the server answered %d: %s", d.status, d.words)
}

func readDeclined(response *http.Response) error {
	words, _ := io.ReadAll(io.LimitReader(response.Body, maxDetail))
	if n := len(words); n > 0 && words[n-1] == '\n' {
		words = words[:n-1]
	}
	return &declined{response.StatusCode, plaintext.Line(string(words), maxDetail)}
}

func statusOf(err error) int {
	if d, ok := errors.AsType[*declined](err); ok {
		return d.status
	}
	return 0
}

// tend dials one address whenever that may yield a missing session.
func (c *Client) tend(ctx context.Context, address string) {
	var complained time.Time
	var err error
	for first := true; c.awaitTurn(ctx, address, first, statusOf(err)); first = false {
		err = c.connect(ctx, address)
		if err == nil || ctx.Err() != nil || statusOf(err) == http.StatusConflict {
			complained = time.Time{}
			continue
		}
		if time.Since(complained) > complainEvery {
			complained = time.Now()
			c.options.Log.Warn("Cannot open a tunnel; trying again", "server", address, "error", err)
		}
		if statusOf(err) == http.StatusUnauthorized && c.options.OnRejected != nil {
			c.options.OnRejected(err)
		}
	}
}

// awaitTurn waits until address is needed and a pause has passed. It returns false once ctx ends.
func (c *Client) awaitTurn(ctx context.Context, address string, first bool, lastStatus int) bool {
	var due time.Time
	for ctx.Err() == nil {
		changed := c.changed.next()
		var timer <-chan time.Time
		switch {
		case !c.needs(address):
			due, first, lastStatus = time.Time{}, false, 0
		case first || !due.IsZero() && !time.Now().Before(due):
			return true
		default:
			c.mu.Lock()
			next := time.Now().Add(jitter(pause(time.Since(c.changedAt), c.flaps, lastStatus)))
			c.mu.Unlock()
			if due.IsZero() || next.Before(due) {
				due = next
			}
			timer = time.After(time.Until(due))
		}
		select {
		case <-changed:
		case <-timer:
		case <-ctx.Done():
		}
	}
	return false
}

// pause grows with the time for which nothing has changed.
func pause(unchanged time.Duration, flaps, lastStatus int) time.Duration {
	shortest := min(shortestPause<<min(flaps, 8), longestPause)
	switch lastStatus {
	case 0:
		return min(max(unchanged/2, shortest), longestPause)
	case http.StatusConflict:
		return min(max(unchanged/16, shortest), longestSearchPause)
	}
	return longestPause
}

// jitter keeps agents that lost a server together from returning together.
func jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/2) }

func (c *Client) header() http.Header {
	if c.options.Header != nil {
		if header := c.options.Header(); header != nil {
			return header.Clone()
		}
	}
	return http.Header{}
}

// connect returns once the server has listed the new session, which then runs by itself.
func (c *Client) connect(ctx context.Context, address string) error {
	conn, err := supervisor.Dial(ctx, address, c.options.TLS())
	if err != nil {
		return err
	}
	select {
	case c.greeting <- struct{}{}:
		defer func() { <-c.greeting }()
	case <-time.After(greetingWait):
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	ws, greeting, err := c.upgrade(conn, address)
	if !keep() {
		err = fmt.Errorf("no answer to the handshake: %w", ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
		return err
	}
	return c.start(ctx, ws, address, greeting)
}

func (c *Client) upgrade(conn net.Conn, address string) (*websocket.Conn, welcome, error) {
	greeting := hello{Version: version.String(), Instance: c.instance}
	for _, server := range c.Connected() {
		greeting.Have = append(greeting.Have, server.ID)
	}
	header := c.header()
	header.Set(helloHeader, encodeHeader(greeting))
	dialer := websocket.Dialer{
		NetDialTLSContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		Subprotocols:      []string{sessionProtocol},
		ReadBufferSize:    websocketReadBuffer,
		WriteBufferSize:   maxMessage,
		WriteBufferPool:   &websocketBuffers,
	}
	ws, response, err := dialer.Dial("wss://"+address+sessionPath, header)
	if response == nil {
		return nil, welcome{}, err
	}
	defer response.Body.Close()
	if err != nil {
		return nil, welcome{}, readDeclined(response)
	}
	answer, err := decodeHeader[welcome](response.Header.Get(welcomeHeader))
	if err != nil {
		return nil, welcome{}, fmt.Errorf("%w: %w", errProtocol, err)
	}
	return ws, answer, nil
}

// start serves a new session, and lists it once the server's first ping shows that the server has.
func (c *Client) start(ctx context.Context, ws *websocket.Conn, address string, greeting welcome) (err error) {
	session := newAgentSession(c, ServerInfo{ID: greeting.Server, Address: address})
	if session.link, err = newLink(ws, &c.limits, session, session.accept); err != nil {
		return err
	}
	ws.SetPingHandler(session.onPing)
	ws.SetPongHandler(session.onPong)
	c.apply(session, greeting)
	c.serving.Go(session.serve)
	select {
	case <-session.listed:
		return nil
	case <-session.done:
		return session.link.ended()
	case <-ctx.Done():
		// One that is being listed at this moment stays.
		session.list.Do(func() { session.link.end(ctx.Err()) })
		return ctx.Err()
	}
}
