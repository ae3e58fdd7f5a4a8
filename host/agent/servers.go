package agent

import (
	"context"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/tunnel"
)

// maxFormerServers bounds the servers that a node remembers after they have left the list.
const maxFormerServers = 4

// remembered keeps some former servers, since after a full stop the last to go need not be the first back.
func remembered(live, former []join.Server) []join.Server {
	all := slices.Clone(live)
	for _, server := range former {
		replaced := slices.ContainsFunc(all, func(s join.Server) bool {
			return s.ID == server.ID || s.Supervisor == server.Supervisor && s.Internal == server.Internal
		})
		if !replaced && len(all) < len(live)+maxFormerServers {
			all = append(all, server)
		}
	}
	return all
}

// noteServers takes a tunnel's list. It lacks the API ports, so a change means asking for the full one.
func (n *Node) noteServers(announced []tunnel.ServerInfo) {
	known := join.TunnelServers(n.identity.Load().Servers)
	if len(known) < len(announced) || !slices.Equal(known[:len(announced)], announced) {
		background.Wake(n.serversChanged)
	}
}

func (n *Node) refreshServers(ctx context.Context) error {
	live, err := fromAnyServer(ctx, n, func(address string) ([]join.Server, error) { return n.client(address).Servers(ctx) })
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	next := *n.identity.Load()
	next.Servers = remembered(live, next.Servers)
	n.identity.Store(&next)
	return n.dir.storeCluster(next.storedCluster)
}

// supervisors lists where to ask: the configured server first, but those that have failed last.
func (n *Node) supervisors() []string {
	addresses := n.addresses(n.options.Seed, func(s join.Server) string { return s.Supervisor.String() })
	slices.SortStableFunc(addresses, func(a, b string) int { return n.failures.last(a).Compare(n.failures.last(b)) })
	return addresses
}

// failures remembers when each address last gave no answer. Its zero value is ready.
type failures struct {
	mu sync.Mutex
	at map[string]time.Time
}

func (f *failures) last(address string) time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.at[address]
}

func (f *failures) note(address string, failed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.at == nil {
		f.at = map[string]time.Time{}
	}
	if delete(f.at, address); failed {
		f.at[address] = time.Now()
	}
}

// apiServers lists where the API is. The configured address comes first, since it may be the only one in reach.
func (n *Node) apiServers() []string {
	first := n.options.Seed
	if entry := n.identity.Load().Entry; entry.API.Port() != entry.Supervisor.Port() {
		host, _, _ := net.SplitHostPort(first)
		first = net.JoinHostPort(host, strconv.Itoa(int(entry.API.Port())))
	}
	return n.addresses(first, func(s join.Server) string { return s.API.String() })
}

func (n *Node) addresses(first string, of func(join.Server) string) []string {
	addresses := []string{first}
	if id := n.identity.Load(); id != nil {
		for _, server := range id.Servers {
			// The configured address already leads to a lone server, and its own may be out of reach.
			if len(id.Servers) == 1 && server == id.Entry {
				continue
			}
			for _, way := range server.Ways() {
				if !slices.Contains(addresses, of(way)) {
					addresses = append(addresses, of(way))
				}
			}
		}
	}
	return addresses
}
