package peers

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"
)

const (
	// longPoll stays below the idle time-outs of common proxies and load balancers.
	longPoll = 25 * time.Second
	// historySize is how many versions an agent can lag and still get only the changes.
	historySize = 64
)

// A Table serves the present peers to agents, which wait on it for changes.
type Table struct {
	// Backend is the server's flannel-backend, by which agents notice a change. Set it before Replace.
	Backend string

	mu    sync.Mutex
	peers map[string]Peer
	// version is a hash of peers, so that it means the same on every server. It is empty before Replace.
	version string
	history []change
	changed chan struct{}
	// answers holds the updates to this version that have been asked for, by the
	// version that they start from, since thousands of agents ask for the same.
	answers map[string][]byte
}

// A change names the peers that differed when the table left a version.
type change struct {
	from  string
	names []string
}

// NewTable returns a table that answers nobody until Replace fills it.
func NewTable() *Table { return &Table{changed: make(chan struct{})} }

// Replace sets the peers and, if they differ, wakes every waiting agent.
func (t *Table) Replace(all []Peer) {
	next := make(map[string]Peer, len(all))
	for _, p := range all {
		next[p.Name] = p
	}
	hash := sha256.New()
	encoder := json.NewEncoder(hash)
	_ = encoder.Encode(t.Backend) // neither these types nor a hash can fail
	for _, name := range slices.Sorted(maps.Keys(next)) {
		_ = encoder.Encode(next[name])
	}
	version := hex.EncodeToString(hash.Sum(nil)[:16])

	t.mu.Lock()
	defer t.mu.Unlock()
	if version == t.version {
		return
	}
	if t.version != "" {
		t.history = append(t.history[max(0, len(t.history)-historySize+1):], change{t.version, differing(t.peers, next)})
	}
	t.peers, t.version, t.answers = next, version, map[string][]byte{}
	close(t.changed)
	t.changed = make(chan struct{})
}

// Lookup returns a peer, and whether it is listed.
func (t *Table) Lookup(name string) (Peer, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p, listed := t.peers[name]
	return p, listed
}

// Changed returns a channel that is closed at the next change.
func (t *Table) Changed() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.changed
}

func differing(old, next map[string]Peer) []string {
	var names []string
	for name, p := range next {
		if !p.Equal(old[name]) {
			names = append(names, name)
		}
	}
	for name := range old {
		if _, stays := next[name]; !stays {
			names = append(names, name)
		}
	}
	return names
}

// ServeHTTP answers as soon as the table differs from the version in the
// "since" parameter, or with 204 if that has not happened in a while.
func (t *Table) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	since := r.URL.Query().Get("since")
	expired := time.After(longPoll)
	for {
		answer, changed := t.answer(since)
		if answer != nil {
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(answer) // the agent asks again
			return
		}
		select {
		case <-changed:
		case <-expired:
			w.WriteHeader(http.StatusNoContent)
			return
		case <-r.Context().Done():
			w.WriteHeader(http.StatusNoContent)
			return
		}
	}
}

// answer returns the encoded update from a version, or else a channel that is closed at the next change.
func (t *Table) answer(version string) ([]byte, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.version == "" || t.version == version {
		return nil, t.changed
	}
	if !slices.ContainsFunc(t.history, func(c change) bool { return c.from == version }) {
		version = "" // whatever it is, it gets the whole list
	}
	if t.answers[version] == nil {
		t.answers[version], _ = json.Marshal(t.since(version)) // the type cannot fail
	}
	return t.answers[version], nil
}

func (t *Table) since(version string) *update {
	u := &update{Version: t.version, Backend: t.Backend}
	names := map[string]bool{}
	for _, change := range slices.Backward(t.history) {
		for _, name := range change.names {
			names[name] = true
		}
		if u.Partial = change.from == version; u.Partial {
			break
		}
	}
	if !u.Partial {
		u.Peers = slices.Collect(maps.Values(t.peers))
		return u
	}
	for name := range names {
		if p, ok := t.peers[name]; ok {
			u.Peers = append(u.Peers, p)
		} else {
			u.Gone = append(u.Gone, name)
		}
	}
	return u
}
