package tunnel

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/supervisor"
)

const (
	laneTimeout = 10 * time.Second
	// laneAttempts is how often a balancer may choose another server than the stream's.
	laneAttempts = 16
)

func (as *agentSession) onLaneFrame(s *Stream, kind frameKind, payload []byte) error {
	if kind == frameStay {
		return fmt.Errorf("%w: a server declined a lane", errProtocol)
	}
	if kind == frameMove && s.beginMove() {
		go as.move(s, string(payload))
	}
	return nil
}

func (as *agentSession) move(s *Stream, ticket string) {
	ctx, cancel := context.WithTimeout(context.Background(), laneTimeout)
	defer cancel()
	go func() {
		select {
		case <-s.over:
			cancel()
		case <-ctx.Done():
		}
	}()
	lane, err := backoff.Retry(ctx, func() (*lane, error) {
		lane, err := as.openLane(ctx, ticket)
		if statusOf(err) != http.StatusMisdirectedRequest {
			err = backoff.Permanent(err)
		}
		return lane, err
	}, backoff.WithBackOff(&backoff.ZeroBackOff{}), backoff.WithMaxTries(laneAttempts))
	switch {
	case err == nil && s.attach(lane):
		s.switchToLane()
	case err == nil:
		lane.close()
	case !s.isOver() && s.abandonMove():
		s.sendControl(frameStay, []byte(plaintext.Line(err.Error(), maxDetail)))
	}
}

func (as *agentSession) openLane(ctx context.Context, ticket string) (*lane, error) {
	conn, err := supervisor.Dial(ctx, as.server.Address, as.client.options.TLS())
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	err = as.presentTicket(conn, ticket)
	if !keep() {
		err = fmt.Errorf("no answer from %s: %w", as.server.Address, ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return newLane(conn)
}

func (as *agentSession) presentTicket(conn net.Conn, ticket string) error {
	request := &http.Request{
		Method: http.MethodGet,
		URL:    &url.URL{Scheme: "https", Host: as.server.Address, Path: lanePath, RawQuery: "server=" + url.QueryEscape(as.server.ID)},
		Header: as.client.header(),
	}
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", laneProtocol)
	request.Header.Set(ticketHeader, ticket)
	if err := request.Write(conn); err != nil {
		return err
	}
	// The server sends nothing more until it has our frameMoved, so the buffer swallows nothing.
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, 32<<10)), request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		return readDeclined(response)
	}
	return nil
}
