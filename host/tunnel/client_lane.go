package tunnel

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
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
	wire, err := backoff.Retry(ctx, func() (*wire, error) {
		wire, err := as.openLane(ctx, ticket, 0)
		if statusOf(err) != http.StatusMisdirectedRequest {
			err = backoff.Permanent(err)
		}
		return wire, err
	}, backoff.WithBackOff(&backoff.ZeroBackOff{}), backoff.WithMaxTries(laneAttempts))
	if err == nil {
		lane, resumable := as.link.newLane(ticket, wire)
		if resumable != nil {
			err = resumable.conn.Attach(wire)
		}
		if err == nil && s.attach(lane) {
			s.switchToLane()
			if resumable != nil {
				as.keepLaneConnected(resumable)
			}
			return
		}
		lane.close()
	}
	if err != nil && !s.isOver() && s.abandonMove() {
		s.sendControl(frameStay, []byte(plaintext.Line(err.Error(), maxDetail)))
	}
}

// keepLaneConnected gives a lane a new connection whenever it has lost one, until it ends.
func (as *agentSession) keepLaneConnected(lane *resumableLane) {
	retry := newBackOff(shortestPause, longestPause, 1.5)
	for attempt := uint64(1); ; {
		laneChanged, sessionChanged := lane.changed.next(), as.client.changed.next()
		var again <-chan time.Time
		if state, _ := lane.conn.State(); state == resume.Ended {
			return
		} else if state == resume.Down && !as.link.suspended() {
			ctx, cancel := context.WithTimeout(lane.ctx, laneTimeout)
			wire, err := as.openLane(ctx, lane.ticket, attempt)
			cancel()
			if attempt++; err == nil {
				err = lane.conn.Attach(wire)
			}
			if statusOf(err) == http.StatusGone {
				lane.conn.Close(errLaneLost)
			} else if err == nil || statusOf(err) == http.StatusMisdirectedRequest {
				retry.Reset()
			}
			// Only this pause leads on, so that a connection which is cut each time is not dialled without rest.
			again, laneChanged = time.After(retry.NextBackOff()), nil
		}
		select {
		case <-again:
		case <-laneChanged:
		case <-sessionChanged:
		}
	}
}

func (as *agentSession) openLane(ctx context.Context, ticket string, attempt uint64) (*wire, error) {
	address := as.server().Address
	conn, err := supervisor.Dial(ctx, address, as.client.options.TLS())
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	err = as.presentTicket(conn, address, ticket, attempt)
	if !keep() {
		err = fmt.Errorf("no answer from %s: %w", address, ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return newLaneWire(conn)
}

func (as *agentSession) presentTicket(conn net.Conn, address, ticket string, attempt uint64) error {
	request := &http.Request{
		Method: http.MethodGet,
		URL:    &url.URL{Scheme: "https", Host: address, Path: lanePath, RawQuery: "server=" + url.QueryEscape(as.serverID)},
		Header: as.client.header(),
	}
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", laneProtocol)
	request.Header.Set(ticketHeader, ticket)
	request.Header.Set(attemptHeader, strconv.FormatUint(attempt, 10))
	if err := request.Write(conn); err != nil {
		return err
	}
	// The answer ends a TLS record, and a read returns no more than one, so the buffer swallows nothing.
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
