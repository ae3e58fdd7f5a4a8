package share

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/join"
)

// lanTimeout is how long a neighbour has to accept a connection.
const lanTimeout = 2 * time.Second

var errWrongContent = errors.New("it sent other content than the digest names")

// open starts a transfer from one source.
func (c *Client) open(ctx context.Context, s source, o order) (response *http.Response, err error) {
	t := &transfer{client: c, node: s.Node, digest: o.digest, wanted: ctx, limit: stallLimit}
	ctx, t.cancel = context.WithCancel(ctx)
	t.stall = time.AfterFunc(stallLimit, t.cancel)
	if o.way == Direct {
		response, err = c.getDirect(ctx, s, o)
	} else {
		response, err = c.servers.Get(ctx, relayPath+"?"+url.Values{"node": {s.Node}, "digest": {o.digest.String()}, "range": {o.byteRange}}.Encode())
	}
	if stalled := !t.stall.Stop(); err != nil {
		if t.cancel(); stalled {
			c.skipped.add(s.Node, skipBroken)
		}
		return nil, err
	}
	t.body, response.Body = response.Body, t
	whole := response.StatusCode == http.StatusOK || strings.HasPrefix(response.Header.Get("Content-Range"), "bytes 0-")
	if response.ContentLength < 0 || !whole && (o.byteRange == "" || response.StatusCode != http.StatusPartialContent) {
		c.skipped.add(s.Node, skipWrong)
		return nil, errors.Join(errWrongContent, t.Close())
	}
	if response.Header.Get(arrivingHeader) != "" {
		t.limit = arrivingStallLimit
	}
	if whole {
		t.verifier = o.digest.Verifier()
	}
	return response, nil
}

func (c *Client) getDirect(ctx context.Context, s source, o order) (*http.Response, error) {
	if c.unreachable.has(s.Address) {
		return nil, fmt.Errorf("%s did not answer a moment ago", s.Address)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+s.Address.String()+contentPath+"?digest="+o.digest.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header = rangeHeader(o.byteRange)
	request.Header.Set(ticketHeader, s.Ticket)
	response, err := (&http.Transport{
		DialContext: (&net.Dialer{Timeout: lanTimeout}).DialContext, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 16 << 10,
		// The check is by the hash that the server gave.
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true, VerifyConnection: func(state tls.ConnectionState) error {
			if sum := sha256.Sum256(state.PeerCertificates[0].Raw); !bytes.Equal(sum[:], s.Certificate) {
				return fmt.Errorf("another machine has %s at this site", s.Address.Addr())
			}
			return nil
		}},
	}).RoundTrip(request)
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "dial" && ctx.Err() == nil {
		c.unreachable.add(s.Address, time.Minute)
	}
	if err == nil {
		err = join.Check(response)
	}
	return response, err
}

// A transfer is the body of a node's answer. It has that node passed over if it stalls, breaks off or is wrong.
type transfer struct {
	client   *Client
	node     string
	digest   digest.Digest
	body     io.ReadCloser
	verifier digest.Verifier // nil for a part of the content
	wanted   context.Context
	cancel   context.CancelFunc
	stall    *time.Timer
	limit    time.Duration // of stall
}

func (t *transfer) Read(p []byte) (int, error) {
	t.stall.Reset(t.limit)
	n, err := t.body.Read(p)
	t.stall.Stop()
	if t.verifier != nil {
		_, _ = t.verifier.Write(p[:n]) // a hash cannot fail
	}
	switch ended := errors.Is(err, io.EOF); {
	case ended && t.verifier != nil && !t.verifier.Verified():
		t.client.skipped.add(t.node, skipWrong)
		t.client.log.Warn("A node sent image content that does not match its digest, and is passed over for a while; check its disk, or revoke it", "node", t.node, "digest", t.digest)
		return n, errWrongContent
	case err != nil && !ended && t.wanted.Err() == nil:
		t.client.skipped.add(t.node, skipBroken)
	}
	return n, err
}

func (t *transfer) Close() error {
	defer t.cancel()
	return t.body.Close()
}

// expiring is a small set whose entries leave by themselves. Its zero value is ready.
type expiring[K comparable] struct {
	mu    sync.Mutex
	until map[K]time.Time
}

func (e *expiring[K]) add(k K, d time.Duration) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.until == nil || len(e.until) >= maxSkipped {
		e.until = map[K]time.Time{}
	}
	if until := time.Now().Add(d); until.After(e.until[k]) {
		e.until[k] = until
	}
}

func (e *expiring[K]) has(k K) bool { return slices.Contains(e.list(), k) }

func (e *expiring[K]) list() []K {
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.until, func(_ K, until time.Time) bool { return time.Now().After(until) })
	return slices.Collect(maps.Keys(e.until))
}
