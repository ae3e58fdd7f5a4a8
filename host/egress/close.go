package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/sdk"
)

// CloseRequest chooses open connections: those that match every field that is set.
type CloseRequest struct {
	IDs []uint64 `json:"ids,omitempty"`
	// Node matches the destination's node, and the agent that carries the connection.
	Node string `json:"node,omitempty"`
	// Pod and Service are NAMESPACE/NAME.
	Pod     string `json:"pod,omitempty"`
	Service string `json:"service,omitempty"`
	// Target matches what was asked for, and the address that was dialled.
	Target string `json:"target,omitempty"`
	// All must be set if nothing else is.
	All bool `json:"all,omitempty"`
}

func (want CloseRequest) matches(r Record) bool {
	is := func(wanted string, values ...string) bool { return wanted == "" || slices.Contains(values, wanted) }
	return (len(want.IDs) == 0 || slices.Contains(want.IDs, r.ID)) && is(want.Node, r.Node, r.Agent) &&
		is(want.Pod, r.Pod) && is(want.Service, r.Service) && is(want.Target, r.Target, r.Address)
}

// Close ends the chosen connections, and returns them. If an ID is not open, it ends none.
func (r *Router) Close(_ context.Context, want CloseRequest) ([]Record, error) {
	switch narrowed := len(want.IDs) > 0 || want.Node+want.Pod+want.Service+want.Target != ""; {
	case !narrowed && !want.All:
		return nil, errors.New("say which connections: give their IDs, or --node, --pod, --service, --target or --all")
	case narrowed && want.All:
		return nil, errors.New("--all closes every connection; leave it out to choose some")
	}
	open := r.tracker.openConns()
	for _, id := range want.IDs {
		if !slices.ContainsFunc(open, func(c *Conn) bool { return c.record.ID == id }) {
			return nil, fmt.Errorf("connection %d is not open, so none was closed; postern connections lists the open ones", id)
		}
	}
	closed := []Record{}
	for _, c := range open {
		if want.matches(c.record) {
			closed = append(closed, r.end(c, "postern connections close"))
		}
	}
	return closed, nil
}

func (r *Router) end(c *Conn, by string) Record {
	c.closedBy.Store(&by)
	_ = c.Close()
	r.log.Info("Closed an open connection", "id", c.record.ID, "target", c.record.Target, "by", by)
	record := c.Record()
	record.State = StateClosed
	return record
}

// rechecker is a Chain whose modules may judge open connections, as *policy.Chain's do.
type rechecker interface {
	RecheckNeeded() <-chan struct{}
	Recheck(*sdk.Request) (v policy.Verdict, mustClose bool)
}

// followPolicies judges the open connections again whenever a module with existing: close changes.
func (r *Router) followPolicies(ctx context.Context) {
	chain, ok := r.chain.(rechecker)
	for ok {
		select {
		case <-ctx.Done():
			return
		case <-chain.RecheckNeeded():
		}
		r.rechecks.Add(1)
		for _, c := range r.tracker.openConns() {
			if ctx.Err() == nil {
				r.recheck(c)
			}
		}
	}
}

// recheck puts each question that led to c again, with its objects as they are now.
func (r *Router) recheck(c *Conn) {
	for _, p := range slices.Backward(c.decided.questions) {
		if p.Node != nil {
			p.Node = cmp.Or(r.index.Node(p.Node.Name), p.Node)
		}
		if p.Pod != nil {
			if now := r.index.Pod(p.Pod.Namespace, p.Pod.Name); now != nil && now.UID == p.Pod.UID {
				p.Pod = now
			}
		}
		if p.service != nil {
			p.service = cmp.Or(r.index.Service(p.service.Namespace, p.service.Name), p.service)
		}
		if v, mustClose := r.chain.(rechecker).Recheck(r.request(c.decided.query, p)); mustClose {
			r.end(c, "policy "+v.Module+because(v.Reason))
			return
		}
	}
}
