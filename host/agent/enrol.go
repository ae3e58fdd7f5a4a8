package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
)

const (
	// rejoinWait is how long a node that has joined before waits for a server at start.
	rejoinWait = 4 * time.Second
	// longestPause bounds the back-off between attempts to join.
	longestPause = 4 * time.Second
)

// Start joins. A node that has joined before goes on with what it has if no server answers soon.
func (n *Node) Start(ctx context.Context) error {
	var err error
	if id := n.identity.Load(); id != nil && time.Now().Before(id.certificate.Leaf.NotAfter) {
		brief, cancel := context.WithTimeout(ctx, rejoinWait)
		defer cancel()
		if err = n.enrol(brief); err != nil && (!join.Final(err) || n.offline != nil && errors.Is(err, join.ErrUntrusted)) {
			n.log.Warn("No server answers; starting with the certificates on disk", "error", err)
			n.mustRejoin.Store(true)
			err = nil
		}
	} else {
		err = n.enrolUntil(ctx, join.Final)
	}
	return err
}

// Rotate renews the node's certificates now.
func (n *Node) Rotate(ctx context.Context) (names []string, err error) {
	if err := n.enrol(ctx); err != nil {
		return nil, err
	}
	for _, purpose := range purposes {
		names = append(names, string(purpose))
	}
	return names, nil
}

// Maintain renews the certificates when due, joins again when they are refused,
// and follows the list of servers, until ctx ends.
func (n *Node) Maintain(ctx context.Context) {
	for ctx.Err() == nil {
		renewAt := pki.RenewAt(n.identity.Load().certificate.Leaf)
		if n.mustRejoin.Load() || time.Now().After(renewAt) {
			_ = n.enrolUntil(ctx, nil)
			// If this clock is far ahead, even a new certificate looks due.
			background.Pause(ctx, time.Second)
			continue
		}
		select {
		case <-ctx.Done():
		// The wall clock is read again each minute, since a timer stands still during suspend.
		case <-time.After(min(time.Until(renewAt), time.Minute)):
		case <-n.rejected:
			n.mustRejoin.Store(true)
		case <-n.serversChanged:
			if err := n.refreshServers(ctx); err != nil && background.Pause(ctx, longestPause) {
				n.log.Debug("Cannot list the servers; trying again", "error", err)
				background.Wake(n.serversChanged)
			}
		}
	}
}

func (n *Node) enrolUntil(ctx context.Context, giveUp func(error) bool) error {
	policy := retry.Policy{Pause: 150 * time.Millisecond, MaxPause: longestPause, Final: giveUp, Log: n.log, Warning: "Cannot join; trying again"}
	return retry.Do(ctx, policy, func() error { return n.enrol(ctx) })
}

// enrol gets new certificates from any server.
func (n *Node) enrol(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	id, err := fromAnyServer(ctx, n, func(address string) (*identity, error) { return n.enrolAt(ctx, address) })
	if err != nil {
		return err
	}
	n.identity.Store(id)
	n.mustRejoin.Store(false)
	n.noteAdmitted()
	background.Wake(n.stepChanged)
	n.log.Info("Node has new certificates", "node", n.request.Node.Name, "expires", id.certificate.Leaf.NotAfter)
	for _, f := range n.renewed {
		f()
	}
	return nil
}

// enrolAt prefers the node's certificate, so that a token which has since expired does no harm.
func (n *Node) enrolAt(ctx context.Context, address string) (*identity, error) {
	var untrusted bool
	if n.identity.Load() != nil && !n.options.Server {
		id, err := n.ask(ctx, n.client(address))
		n.noteRefusal(err)
		var refusal *join.Refusal
		unknown := errors.As(err, &refusal) && refusal.Status == http.StatusUnauthorized
		// Only the configured server may lead the node into another cluster.
		moved := errors.Is(err, join.ErrUntrusted) && address == n.options.Seed
		if !unknown && !moved {
			return id, err
		}
		if n.options.Token.Password == "" {
			return nil, fmt.Errorf("%w; set token or token-file", err)
		}
		untrusted = moved
	}
	client, err := join.Learn(ctx, "https://"+address, n.options.token())
	if err != nil && untrusted {
		// It may be a router that answers for every address while its uplink is down.
		return nil, fmt.Errorf("%w (%w)", err, join.ErrUntrusted)
	}
	if err != nil {
		return nil, err
	}
	return n.ask(ctx, client)
}

func (n *Node) ask(ctx context.Context, client *join.Client) (*identity, error) {
	grant, err := client.Join(ctx, n.request)
	if err != nil {
		return nil, err
	}
	var former []join.Server
	if id := n.identity.Load(); id != nil && string(id.ca) == string(client.CA) {
		former = id.Servers
	}
	ca := []byte(cmp.Or(grant.ServerCA, string(client.CA)))
	return n.dir.save(ca, grant, storedCluster{grant.Cluster, grant.Self, remembered(grant.Servers, former), grant.Pins, grant.CAStep})
}
