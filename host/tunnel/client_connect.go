package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/gorilla/websocket"
	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
	"github.com/postern-project/postern/host/version"
)

const (
	handshakeTimeout = 15 * time.Second
	// handshakeTurnWait is how long a handshake waits its turn behind one that hangs.
	handshakeTurnWait = 2 * time.Second

	shortestPause = 100 * time.Millisecond
	// longestPause keeps an agent's return within seconds of its server's or its link's.
	longestPause = 2 * time.Second
	// longestSearchPause applies while an address leads only to servers that have a session already.
	longestSearchPause = 15 * time.Second
	// steadyAfter is how long the sessions must stay as they are for the back-off to start anew.
	steadyAfter = 5 * time.Second
	warnEvery   = 30 * time.Second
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
	return &declined{response.StatusCode, plaintext.Line(strings.TrimSuffix(string(words), "\n"), maxDetail)}
}

func statusOf(err error) int {
	if d, ok := errors.AsType[*declined](err); ok {
		return d.status
	}
	return 0
}

// newBackOff grows from shortest to longest. Its jitter keeps agents that lost a server together from returning together.
func newBackOff(shortest, longest time.Duration, multiplier float64) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: shortest * 3 / 4, MaxInterval: longest * 3 / 4, RandomizationFactor: 1.0 / 3, Multiplier: multiplier,
	}
}

// keepConnected dials one address whenever that may yield a missing session.
func (c *Client) keepConnected(ctx context.Context, address string) {
	retry := newBackOff(shortestPause, longestPause, 1.5)
	search := newBackOff(shortestPause, longestSearchPause, 1.05)
	refused := newBackOff(longestPause, longestPause, 1)
	warnings := rate.Sometimes{Interval: warnEvery}
	for due, changed, changedAt := time.After(0), c.changed.next(), time.Now(); ctx.Err() == nil; {
		if !c.needs(address) {
			due = nil
		} else if due == nil {
			due = time.After(retry.NextBackOff())
		}
		select {
		case <-ctx.Done():
		case <-changed:
			if search.Reset(); time.Since(changedAt) > steadyAfter {
				retry.Reset()
				due = nil
			}
			changed, changedAt = c.changed.next(), time.Now()
		case <-due:
			err := c.connect(ctx, address)
			switch due = nil; {
			case err == nil || ctx.Err() != nil:
				warnings = rate.Sometimes{Interval: warnEvery}
				continue
			case statusOf(err) == http.StatusConflict:
				due = time.After(search.NextBackOff())
				continue
			case statusOf(err) != 0:
				due = time.After(refused.NextBackOff())
			}
			warnings.Do(func() { c.options.Log.Warn("Cannot open a tunnel; trying again", "server", address, "error", err) })
			if statusOf(err) == http.StatusUnauthorized && c.options.OnRejected != nil {
				c.options.OnRejected(err)
			}
		}
	}
}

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
	case c.handshaking <- struct{}{}:
		defer func() { <-c.handshaking }()
	case <-time.After(handshakeTurnWait):
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	under := &websocketConn{conn}
	ws, handshake, err := c.upgrade(under, address)
	if !keep() {
		err = fmt.Errorf("no answer to the handshake: %w", ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
		return err
	}
	if session := c.resumed(handshake); session != nil {
		session.address.Store(&address)
		c.apply(session, handshake)
		defer context.AfterFunc(ctx, func() { session.link.resumable.Disconnect(ctx.Err()) })()
		return session.link.attach(conn)
	}
	return c.start(ctx, ws, under, address, handshake)
}

func (c *Client) upgrade(conn net.Conn, address string) (*websocket.Conn, welcome, error) {
	handshake := hello{Version: version.String(), Instance: c.instance, Resumable: c.resumeOffer()}
	for _, server := range c.Connected() {
		handshake.Have = append(handshake.Have, server.ID)
	}
	header := c.header()
	header.Set(helloHeader, encodeHeader(handshake))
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
func (c *Client) start(ctx context.Context, ws *websocket.Conn, under *websocketConn, address string, handshake welcome) error {
	session, network := newAgentSession(c, ServerInfo{ID: handshake.Server, Address: address}), under.Conn
	if terms := handshake.Resumable; terms != nil {
		session.secret = terms.Secret
		session.link.makeResumable(resume.AgentSession, terms.Timeout, &c.unacknowledged)
	}
	if err := session.link.open(ws, under, session.accept); err != nil {
		return err
	}
	c.replace(session)
	ws.SetPingHandler(session.onPing)
	ws.SetPongHandler(session.onPong)
	c.apply(session, handshake)
	c.serving.Go(session.serve)
	if session.link.resumable != nil {
		c.serving.Go(func() {
			if err := session.link.attach(network); err != nil {
				session.link.end(err)
			}
		})
	}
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
