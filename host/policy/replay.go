package policy

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/internal/suggest"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

// RecentPath is the admin route that returns [Recent].
const RecentPath = "/v1/policies/recent"

// RecentRequest is the body of a call to RecentPath.
type RecentRequest struct {
	// Module is the name under which a module will be replayed, if one will.
	Module string `json:"module,omitempty"`
}

// Recent is a server's record of requests, with all that a replay needs to know
// of its chain. So a module on trial runs in the command, never in the server.
type Recent struct {
	Module string `json:"module"`
	// These are the options that Module has, or would have.
	OnFailure   config.OnFailure `json:"onFailure"`
	Timeout     time.Duration    `json:"timeout"`
	MemoryLimit int64            `json:"memoryLimit"`
	Settings    []byte           `json:"settings,omitempty"`
	// Dropped counts the requests that newer ones have pushed out.
	Dropped  uint64     `json:"dropped"`
	Requests []Recorded `json:"requests"`
}

// Recorded is one distinct request.
type Recorded struct {
	Wire  []byte    `json:"wire"` // as the ABI encodes it
	Count uint64    `json:"count"`
	Last  time.Time `json:"last"`
	// Now is the present chain's answer, and Without that of the chain less the module.
	Now     Outcome `json:"now"`
	Without Outcome `json:"without"`
}

// Outcome is a verdict in words.
type Outcome struct {
	// Route is what is done, such as "deny" or "tunnel edge-1", or "fail".
	Route  string `json:"route"`
	Module string `json:"module,omitempty"`
	Reason string `json:"reason,omitempty"`
}

func newOutcome(v Verdict) Outcome {
	if v.Err != nil {
		return Outcome{"fail", v.Module, v.Err.Error()}
	}
	route := v.Decision
	route.Reason = ""
	return Outcome{route.String(), v.Module, v.Reason}
}

func (c *Chain) recentRequests(ctx context.Context, in RecentRequest) (Recent, error) {
	s, err := c.snapshot()
	if err != nil {
		return Recent{}, err
	}
	o := configured(c.loader.live.Current(), in.Module)
	if e := s.find(in.Module); e != nil {
		o = e.tried.options
	}
	out := Recent{Module: in.Module, OnFailure: o.OnFailure, Timeout: o.Timeout, MemoryLimit: o.MemoryLimit, Settings: o.Settings}
	var all []seen
	all, out.Dropped = c.recent.list()
	for _, one := range all {
		request, err := sdk.ParseRequest(one.facts)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return Recent{}, err
		}
		request.Time = one.last
		r := Recorded{Count: one.count, Last: one.last}
		c.put(request, func(s *generation, q *question) (Verdict, bool) {
			s = s.without((*entry).monitored)
			verdict, current := s.run(q, nil)
			r.Wire, r.Now = slices.Clone(q.call.Request), newOutcome(verdict)
			if current && verdict.Module == in.Module {
				verdict, current = s.without(func(e *entry) bool { return e.name == in.Module }).run(q, nil)
			}
			r.Without = newOutcome(verdict)
			return verdict, current
		})
		out.Requests = append(out.Requests, r)
	}
	return out, nil
}

// Replayed is what a module would change.
type Replayed struct {
	Module   string   `json:"module"`
	Requests int      `json:"requests"` // distinct ones
	Dropped  uint64   `json:"dropped"`
	Changes  []Change `json:"changes"` // the most frequent first
}

// Change is a destination that would be treated otherwise.
type Change struct {
	Target string    `json:"target"`
	Object string    `json:"object,omitempty"` // the pod, the Service or the node
	Count  uint64    `json:"count"`
	Last   time.Time `json:"last"`
	Before Outcome   `json:"before"`
	After  Outcome   `json:"after"`
}

// Replay puts the requests to a module as if it were enforced, at its name's place in the chain.
func (r Recent) Replay(ctx context.Context, module *sandbox.Module) (Replayed, error) {
	out := Replayed{Module: r.Module, Requests: len(r.Requests), Dropped: r.Dropped, Changes: []Change{}}
	candidate := &entry{name: r.Module, state: StateActive, options: config.Policy{OnFailure: r.OnFailure}, module: module}
	alone := generation{entries: []*entry{candidate}}
	var q question
	for _, recorded := range r.Requests {
		request, err := sdk.ParseRequest(string(recorded.Wire))
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return out, err
		}
		after := recorded.Without
		if decider := (Verdict{Module: after.Module}); decider.Module == "" || decider.Builtin() || compareNames(r.Module, decider.Module) < 0 {
			q.encode(request, request.Mode)
			if verdict, _ := alone.run(&q, nil); verdict.Module != "" {
				after = newOutcome(verdict)
			}
		}
		if after.Route != recorded.Now.Route {
			out.Changes = append(out.Changes, Change{askedTarget(request), object(request), recorded.Count, recorded.Last, recorded.Now, after})
		}
	}
	slices.SortStableFunc(out.Changes, func(a, b Change) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Target, b.Target)) })
	return out, nil
}

// askedTarget adds what the client asked for, if that is not the address itself.
func askedTarget(r *sdk.Request) string {
	if asked := net.JoinHostPort(plaintext.Line(r.Host, 255), strconv.Itoa(int(r.AskedPort))); asked != target(r) {
		return asked + " at " + target(r)
	}
	return target(r)
}

func object(r *sdk.Request) string {
	switch {
	case r.Pod.Name != "":
		return "pod " + r.Pod.Namespace + "/" + r.Pod.Name
	case r.Service.Name != "":
		return "service " + r.Service.Namespace + "/" + r.Service.Name
	case r.Node.Name != "":
		return "node " + r.Node.Name
	}
	return ""
}

// AllowList is the settings of the allow-list example.
type AllowList struct {
	Rules []suggest.Rule `json:"rules" yaml:"rules"`
}

// Suggest returns settings that admit the requests. Unless withDenied is set,
// it leaves out those that the chain denies, and counts them.
func (r Recent) Suggest(withDenied bool) (settings AllowList, leftOut int, err error) {
	var requests []*sdk.Request
	for _, recorded := range r.Requests {
		if !withDenied && recorded.Now.Route == sdk.ActionDeny.String() {
			leftOut++
			continue
		}
		request, err := sdk.ParseRequest(string(recorded.Wire))
		if err != nil {
			return settings, 0, err
		}
		requests = append(requests, request)
	}
	return AllowList{suggest.Rules(requests)}, leftOut, nil
}
