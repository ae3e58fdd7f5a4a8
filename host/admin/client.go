package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"syscall"

	"github.com/postern-project/postern/host/unixsock"
)

// ErrNotRunning means that nothing listens on the admin socket.
var ErrNotRunning = errors.New("no server is running")

// StartingError is the answer of a server that has yet to finish its start.
type StartingError string

func (e StartingError) Error() string { return string(e) }

// Client reaches the server at one admin socket.
type Client struct{ http *http.Client }

// NewClient returns a client for the socket at path. It connects at each call.
func NewClient(path string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := unixsock.Dial(ctx, path)
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
			return nil, fmt.Errorf("%w at %s; start one, or give this command the server's --data-dir or --config (with sudo, if it runs as root)", ErrNotRunning, path)
		case errors.Is(err, fs.ErrPermission):
			return nil, fmt.Errorf("permission denied on %s; run this command as the server's user", path)
		}
		return conn, err
	}
	return &Client{&http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}}
}

// Call sends in to a JSON route and returns its answer.
func Call[In, Out any](ctx context.Context, c *Client, path string, in In) (Out, error) {
	var out Out
	body, err := post(ctx, c, path, in)
	if err != nil {
		return out, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&out); err != nil {
		return out, fmt.Errorf("cannot read the server's answer: %w", err)
	}
	return out, nil
}

// Watch calls each for every item of a Stream route. It returns nil when the
// stream is complete, and when ctx is cancelled, which is how a user ends a watch.
func Watch[In, Item any](ctx context.Context, c *Client, path string, in In, each func(Item) error) error {
	body, err := post(ctx, c, path, in)
	if err != nil {
		return unlessCancelled(ctx, err)
	}
	defer body.Close()
	for decoder := json.NewDecoder(body); ; {
		var next line[Item]
		switch err := decoder.Decode(&next); {
		case err != nil:
			return unlessCancelled(ctx, fmt.Errorf("lost the connection to the server: %w", err))
		case next.Error != "":
			return errors.New(next.Error)
		case next.End:
			return nil
		case next.Item != nil:
			if err := each(*next.Item); err != nil {
				return err
			}
		}
	}
}

func unlessCancelled(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil
	}
	return err
}

func post[In any](ctx context.Context, c *Client, path string, in In) (io.ReadCloser, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://postern"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		// The made-up URL would only confuse.
		err = wrapped.Err
	}
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
		return nil, errors.New("the server closed the connection before it answered; see its log")
	}
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var failure line[struct{}]
	if json.NewDecoder(response.Body).Decode(&failure) != nil || failure.Error == "" {
		return nil, fmt.Errorf("the server answered %s", response.Status)
	}
	if response.StatusCode == http.StatusServiceUnavailable {
		return nil, StartingError(failure.Error)
	}
	return nil, errors.New(failure.Error)
}
