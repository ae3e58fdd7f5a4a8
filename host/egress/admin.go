package egress

import (
	"context"
	"fmt"
	"slices"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/routes"
)

// The admin routes.
const (
	ExplainPath     = "/v1/explain"
	RoutesPath      = "/v1/routes"
	ConnectionsPath = "/v1/connections"
	WatchPath       = "/v1/connections/watch"
)

// shownConflicts bounds the status of a cluster where every site has the same addresses.
const shownConflicts = 10

// RoutesRequest narrows a listing. Empty fields match everything.
type RoutesRequest struct {
	Node string           `json:"node,omitempty"`
	Kind routes.EntryKind `json:"kind,omitempty"`
}

// ListedRoute is an entry of the index, with the state of its node's agent.
type ListedRoute struct {
	routes.Entry

	// Agent is empty if the entry has no node.
	Agent string `json:"agent,omitempty"`
}

// Routes lists the index.
func (r *Router) Routes(_ context.Context, want RoutesRequest) ([]ListedRoute, error) {
	if want.Kind != "" && !slices.Contains(routes.EntryKinds, want.Kind) {
		return nil, fmt.Errorf("there is no kind %q; use one of %v", want.Kind, routes.EntryKinds)
	}
	if !r.hasSynced() {
		return nil, notReady("anything")
	}
	listed := []ListedRoute{}
	agents := map[string]string{"": ""}
	for _, e := range r.index.Entries() {
		if want.Node != "" && e.Node != want.Node || want.Kind != "" && e.Kind != want.Kind {
			continue
		}
		if _, ok := agents[e.Node]; !ok {
			agents[e.Node] = r.agentState(e.Node).Word()
		}
		listed = append(listed, ListedRoute{Entry: e, Agent: agents[e.Node]})
	}
	if len(listed) == 0 && want.Node != "" && r.index.Node(want.Node) == nil {
		return nil, fmt.Errorf("there is no node %q; postern routes --kind node lists the known ones", want.Node)
	}
	return listed, nil
}

func adminRoutes(r *Router) admin.Outs {
	all := []admin.Route{
		admin.JSON(ExplainPath, r.Explain),
		admin.JSON(RoutesPath, r.Routes),
		admin.JSON(ConnectionsPath, func(context.Context, struct{}) (Connections, error) { return r.tracker.Connections(), nil }),
		admin.Stream(WatchPath, func(ctx context.Context, _ struct{}, send func(Record) error) error {
			return r.tracker.Watch(ctx, send)
		}),
	}
	// A start-up that does not end is one of the things to explain.
	for i := range all {
		all[i].Early = true
	}
	return admin.Outs{Routes: all}
}

func healthCheck(r *Router) health.Out {
	return health.Out{Check: health.Check{Name: "routing", Report: r.report}}
}

func (r *Router) report(context.Context) []health.Item {
	if !r.hasSynced() {
		return []health.Item{{Name: "index", Detail: "waiting for the first list from the API server; connections get 503 until then", Gates: true}}
	}
	size := r.index.Size()
	items := []health.Item{{
		Name: "index", Healthy: true, Gates: true,
		Detail: fmt.Sprintf("%s mode; %d nodes, %d pods, %d services", r.mode(), size.Nodes, size.Pods, size.Services),
	}}
	for _, clash := range r.index.Clashes() {
		if live := r.live(clash.Nodes); len(live) > 1 && len(items) <= shownConflicts {
			item := health.Item{Name: clash.IP.String(), Healthy: r.byName, Detail: "ambiguous: shared by nodes " + routes.NameSome(live)}
			if !r.byName {
				item.Detail += "; " + routes.AmbiguityCure
			}
			items = append(items, item)
		}
	}
	return items
}
