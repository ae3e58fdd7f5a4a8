package share

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	// maxDownloads bounds what a server remembers that one node has asked for.
	maxDownloads = 256
	// downloadMemory is how long such a node is offered to its neighbours.
	downloadMemory = time.Hour
)

// Routes returns the supervisor's routes, which answer only the nodes that authenticate names.
func (t *Tracker) Routes(authenticate tunnel.Authenticator) (routes []supervisor.Route) {
	for path, serve := range map[string]func(http.ResponseWriter, *http.Request, *member){
		findPath: t.serveFind, resolvePath: t.serveResolve, relayPath: t.serveRelay,
	} {
		routes = append(routes, supervisor.Route{Pattern: "GET " + path, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			node, err := authenticate(r)
			if err != nil {
				refuse(w, err)
				return
			}
			t.mu.Lock()
			asker := t.members[node]
			t.mu.Unlock()
			switch {
			case asker == nil:
				http.Error(w, "this node has no tunnel to the server yet", http.StatusServiceUnavailable)
			case !asker.requests.Allow():
				http.Error(w, "this node asks for images too often", http.StatusTooManyRequests)
			default:
				serve(w, r, asker)
			}
		})})
	}
	return routes
}

func refuse(w http.ResponseWriter, err error) {
	status := http.StatusBadGateway
	if refusal, ok := errors.AsType[*join.Refusal](err); ok && refusal.Status >= http.StatusBadRequest {
		status = refusal.Status
	}
	http.Error(w, err.Error(), status)
}

func (t *Tracker) serveResolve(w http.ResponseWriter, r *http.Request, _ *member) {
	tag := keyOf(r.FormValue("image"))
	var votes []vote
	t.mu.Lock()
	for _, m := range t.members {
		if m.inventory != nil && m.inventory.Tags[tag] != "" {
			votes = append(votes, vote{resolution{m.inventory.Tags[tag], m.name}, m.server})
		}
	}
	t.mu.Unlock()
	slices.SortFunc(votes, func(a, b vote) int { return strings.Compare(a.Node, b.Node) })
	switch answer, err := elect(votes); {
	case errors.Is(err, errNoTag):
		http.Error(w, err.Error(), http.StatusNotFound)
	case err != nil:
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		writeJSON(w, answer)
	}
}

func (t *Tracker) serveFind(w http.ResponseWriter, r *http.Request, asker *member) {
	query := r.URL.Query()
	d, skip := digest.Digest(query.Get("digest")), query["skip"]
	if !Shareable(d) || len(skip) > maxSkipped {
		http.Error(w, "the digest is malformed, or too many nodes are skipped", http.StatusBadRequest)
		return
	}
	writeJSON(w, t.find(asker, d, Way(query.Get("way")), query.Has("downloading"), skip))
}

// find returns the best sources. If the asker is downloading, it is offered to those who ask after it,
// so that nodes which want an image at the same moment still fetch it once.
func (t *Tracker) find(asker *member, d digest.Digest, way Way, downloading bool, skip []string) (sources []source) {
	wanted, now := keyOf(d), time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	var began time.Time
	if downloading && way == Direct {
		began = asker.beginDownload(wanted, now)
	}
	var candidates []candidate
	for _, m := range t.members {
		if m == asker || m.inventory == nil {
			continue
		}
		c := candidate{member: m, preference: m.relayPreference()}
		if way == Direct {
			if c.preference = m.place.nearness(asker.place); c.preference == 0 || m.inventory.Certificate == nil {
				continue
			}
		}
		if !m.inventory.has(wanted) {
			// Only an earlier download is followed, or two nodes could wait for each other.
			if c.began = m.downloads[wanted]; now.Sub(c.began) > downloadMemory || !c.began.Before(began) {
				continue
			}
		}
		candidates = append(candidates, c)
	}
	rank(candidates, asker.key)
	for _, c := range candidates {
		if agent, connected := t.agents.Agent(c.name); !connected || agent.Late && way != Direct || slices.Contains(skip, c.name) {
			continue
		}
		s := source{Node: c.name}
		if way == Direct {
			until := c.inventory.Uptime + now.Sub(c.heard) + ticketLife
			s.Address, s.Certificate, s.Ticket = c.address, c.inventory.Certificate, signTicket(c.inventory.Secret, d, until)
		}
		if sources = append(sources, s); len(sources) == maxHolders {
			break
		}
	}
	return sources
}

func (m *member) beginDownload(k key, now time.Time) time.Time {
	if m.downloads == nil || len(m.downloads) >= maxDownloads {
		m.downloads = map[key]time.Time{}
	}
	if now.Sub(m.downloads[k]) > downloadMemory {
		m.downloads[k] = now
	}
	return m.downloads[k]
}

func (t *Tracker) serveRelay(w http.ResponseWriter, r *http.Request, asker *member) {
	d, node := digest.Digest(r.FormValue("digest")), r.FormValue("node")
	t.mu.Lock()
	m := t.members[node]
	offered := m != nil && m.inventory != nil && m.inventory.has(keyOf(d))
	t.mu.Unlock()
	if !offered || !Shareable(d) {
		http.Error(w, "it does not offer that content", http.StatusNotFound)
		return
	}
	// A revocation ends the asker's session, and so this transfer.
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(asker.alive, cancel)()
	response, err := t.ask(ctx, node, contentPath+"?digest="+d.String(), rangeHeader(r.FormValue("range")))
	if err != nil {
		refuse(w, err)
		return
	}
	defer response.Body.Close()
	CopyHeaders(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	if _, err := io.Copy(boundedWriter{w}, response.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
}

func rangeHeader(value string) http.Header {
	if value == "" {
		return http.Header{}
	}
	return http.Header{"Range": {value}}
}
