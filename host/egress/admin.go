package egress

import (
	"context"
	"fmt"
	"slices"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/routes"
)

// The admin routes.
const (
	ExplainPath     = "/v1/explain"
	RoutesPath      = "/v1/routes"
	ConnectionsPath = "/v1/connections"
	WatchPath       = "/v1/connections/watch"
	ClosePath       = "/v1/connections/close"
)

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
		admin.JSON(ClosePath, r.Close),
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
