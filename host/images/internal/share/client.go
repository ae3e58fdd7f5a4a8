package share

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/join"
)

// A Way is how content travels from another node.
type Way string

// The ways.
const (
	Direct Way = "direct"
	Relay  Way = "relay"
)

const (
	askTimeout = 8 * time.Second
	// How long a node is passed over after a transfer that broke off, and after wrong content.
	skipBroken, skipWrong = time.Minute, 10 * time.Minute
	maxSkipped            = 32
)

// ErrNotFound means that no node offers what was asked for.
var ErrNotFound = errors.New("no other node has it")

// Servers asks any server, as this node. An answer other than 2xx is a *join.Refusal. *agent.Node is one.
type Servers interface {
	Get(ctx context.Context, path string) (*http.Response, error)
}

// A Client fetches from other nodes.
type Client struct {
	servers Servers
	log     *slog.Logger

	skipped     expiring[string]
	unreachable expiring[netip.AddrPort]
	// silent holds one entry while the servers do not answer, so that each layer does not wait for them again.
	silent expiring[struct{}]
}

// NewClient returns a Client.
func NewClient(servers Servers, log *slog.Logger) *Client { return &Client{servers: servers, log: log} }

// Resolve returns the digest that other nodes have under a name with a tag. Nothing proves it.
func (c *Client) Resolve(ctx context.Context, image string) (digest.Digest, error) {
	answer, err := ask[resolution](ctx, c, resolvePath, url.Values{"image": {image}})
	if err == nil {
		c.log.Info("No registry gave this tag, so it is taken from other nodes", "image", image, "digest", answer.Digest, "node", answer.Node)
	}
	return answer.Digest, err
}

// Manifest returns a manifest or an index that has been checked against d.
func (c *Client) Manifest(ctx context.Context, way Way, d digest.Digest) (text []byte, err error) {
	err = c.fetch(ctx, order{way: way, digest: d}, func(response *http.Response) error {
		defer response.Body.Close()
		if response.ContentLength > maxManifestSize {
			return errors.New("it is too large for a manifest")
		}
		read, err := io.ReadAll(response.Body)
		if err == nil {
			text = read
		}
		return err
	})
	return text, err
}

// Blob returns an answer whose body ends in an error unless it matches d. With byteRange,
// the value of a Range header, only containerd can check that.
func (c *Client) Blob(ctx context.Context, way Way, d digest.Digest, byteRange string) (blob *http.Response, err error) {
	err = c.fetch(ctx, order{way: way, digest: d, byteRange: byteRange, blob: true}, func(response *http.Response) error {
		blob = response
		return nil
	})
	return blob, err
}

// An order is one piece of content to fetch.
type order struct {
	way       Way
	digest    digest.Digest
	byteRange string
	blob      bool
}

// fetch gives use the answer of one source after another, until it accepts one.
func (c *Client) fetch(ctx context.Context, o order, use func(*http.Response) error) error {
	if !Shareable(o.digest) {
		return ErrNotFound
	}
	query := url.Values{"digest": {o.digest.String()}, "way": {string(o.way)}, "skip": c.skipped.list()}
	if o.blob {
		query.Set("downloading", "")
	}
	sources, err := ask[[]source](ctx, c, findPath, query)
	if err != nil {
		return err
	}
	err = ErrNotFound
	for _, s := range sources {
		var response *http.Response
		if response, err = c.open(ctx, s, o); err == nil {
			err = use(response)
		}
		if err == nil {
			c.log.Debug("Fetching from another node", "digest", o.digest, "node", s.Node, "way", o.way)
			return nil
		}
		c.log.Debug("Cannot fetch from another node", "digest", o.digest, "node", s.Node, "way", o.way, "cause", err)
		err = fmt.Errorf("node %s: %w", s.Node, err)
	}
	return err
}

func ask[T resolution | []source](ctx context.Context, c *Client, path string, query url.Values) (answer T, _ error) {
	if c.silent.has(struct{}{}) {
		return answer, errors.New("no server answered a moment ago")
	}
	asking, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	response, err := c.servers.Get(asking, path+"?"+query.Encode())
	// A server without embedded-registry says the same.
	if refusal, ok := errors.AsType[*join.Refusal](err); ok && refusal.Status == http.StatusNotFound {
		return answer, ErrNotFound
	}
	if err != nil {
		if asking.Err() != nil && ctx.Err() == nil {
			c.silent.add(struct{}{}, 30*time.Second)
		}
		return answer, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(io.LimitReader(response.Body, 64<<10))
	if err == nil {
		err = json.Unmarshal(text, &answer)
	}
	return answer, err
}
