package peers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"
)

// maxUpdateBytes is several times the size of 5,000 dual-stack nodes with the longest names.
const maxUpdateBytes = 16 << 20

// A Follower keeps an agent's copy of a server's Table. It is not safe for concurrent use.
type Follower struct {
	// Get asks any server for a path, as this node.
	Get func(ctx context.Context, path string) (*http.Response, error)

	version string
	backend string
	peers   map[string]Peer
}

// Next waits until the peers differ from those it last returned, and returns all of them by name.
func (f *Follower) Next(ctx context.Context) (map[string]Peer, error) {
	for {
		changed, err := f.poll(ctx)
		if err != nil {
			return nil, err
		}
		if changed {
			return maps.Clone(f.peers), nil
		}
	}
}

// Backend returns the flannel-backend of the server that Next last heard from, or "" if that is too old to tell.
func (f *Follower) Backend() string { return f.backend }

func (f *Follower) poll(ctx context.Context) (changed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, longPoll+10*time.Second)
	defer cancel()
	resp, err := f.Get(ctx, Path+"?since="+url.QueryEscape(f.version))
	if err != nil {
		return false, err
	}
	defer func() { _ = resp.Body.Close() }()
	switch resp.StatusCode {
	case http.StatusNoContent:
		return false, nil
	case http.StatusOK:
		return true, f.read(resp.Body)
	}
	return false, fmt.Errorf("the server answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
}

// read applies an update whole or not at all.
func (f *Follower) read(body io.Reader) error {
	var u update
	if err := json.NewDecoder(io.LimitReader(body, maxUpdateBytes)).Decode(&u); err != nil {
		return fmt.Errorf("read the list of peers: %w", err)
	}
	if u.Version == "" {
		return errors.New("the list of peers has no version")
	}
	for _, p := range u.Peers {
		if !p.wellFormed() {
			return fmt.Errorf("the list of peers has an empty address for %.80q", p.Name)
		}
	}
	if !u.Partial || f.peers == nil {
		f.peers = make(map[string]Peer, len(u.Peers))
	}
	for _, p := range u.Peers {
		f.peers[p.Name] = p
	}
	for _, name := range u.Gone {
		delete(f.peers, name)
	}
	f.version, f.backend = u.Version, u.Backend
	return nil
}

func (p Peer) wellFormed() bool {
	ok := true
	for _, addr := range slices.Concat(p.Addresses, p.External) {
		ok = ok && addr.IsValid()
	}
	for _, cidr := range p.PodCIDRs {
		ok = ok && cidr.IsValid()
	}
	return ok
}
