package egress

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/sdk"
)

// maxSteps bounds an explanation of a Service with very many endpoints.
const maxSteps = 64

// ExplainRequest asks what would become of a connection.
type ExplainRequest struct {
	// Target is HOST:PORT, pod/NS/NAME:PORT, svc/NS/NAME:PORT or node/NAME.
	Target string `json:"target"`
	// Dial makes the connection, and closes it with no byte sent.
	Dial bool `json:"dial"`
	// Caller is the selection that asks.
	Caller sdk.Caller `json:"caller,omitempty"`
}

// Explanation tells how a connection was, or would be, routed.
type Explanation struct {
	// Asked is the request's Target, and Target what the API server would send for it.
	Asked  string   `json:"asked"`
	Target string   `json:"target"`
	Mode   sdk.Mode `json:"mode"`
	Dialed bool     `json:"dialed"`
	// Steps has one entry for each question to the chain.
	Steps []Step `json:"steps"`
	// Agents describes each node that the steps name.
	Agents  []AgentState `json:"agents"`
	Route   Route        `json:"route"`
	Failure *Failure     `json:"failure,omitempty"`
	Seconds float64      `json:"seconds"`
}

// Step is one address, the chain's answers on it, and the dials that followed.
type Step struct {
	Destination

	InClusterCIDR bool     `json:"inClusterCIDR"`
	CIDRNode      string   `json:"cidrNode,omitempty"`
	Answers       []Answer `json:"answers"`
	Dials         []Dial   `json:"dials,omitempty"`
}

// Answer is what one module said.
type Answer struct {
	Module string `json:"module"`
	// Action and Decision are empty if the module failed.
	Action   string  `json:"action,omitempty"`
	Decision string  `json:"decision,omitempty"`
	Monitor  bool    `json:"monitor,omitempty"`
	Error    string  `json:"error,omitempty"`
	Seconds  float64 `json:"seconds"`
}

// Dial is one try at an address. Without ExplainRequest.Dial it is only planned.
type Dial struct {
	Route

	Failure *Failure `json:"failure,omitempty"`
	Seconds float64  `json:"seconds"`
}

// Explain routes a connection as Dial does, and notes each step. It shows in no
// metric or access log. A connection that fails is no error: see Failure.
func (r *Router) Explain(ctx context.Context, request ExplainRequest) (Explanation, error) {
	e := Explanation{Asked: request.Target, Target: request.Target, Mode: r.mode(), Dialed: request.Dial, Steps: []Step{}, Agents: []AgentState{}}
	s, err := parseSubject(request.Target)
	if err != nil {
		return e, err
	}
	if s.kind != "" {
		if !r.hasSynced() {
			e.Failure = notReady(request.Target)
			return e, nil
		}
		if e.Target, err = r.targetOf(s); err != nil {
			return e, err
		}
	}
	began, notes := time.Now(), &trace{}
	asked, f := parseTarget(e.Target)
	o := failed(f)
	if f == nil {
		o = r.connect(ctx, query{asked, request.Caller}, notes, !request.Dial)
	}
	if o.stream != nil {
		_ = o.stream.Close()
	}
	e.Seconds, e.Steps, e.Route, e.Failure = time.Since(began).Seconds(), notes.snapshot(), o.route, o.failure
	if o.failure != nil {
		e.Route = o.failure.route
	}
	nodes := []string{e.Route.Agent}
	for _, step := range e.Steps {
		nodes = append(nodes, step.Node)
		for _, dial := range step.Dials {
			nodes = append(nodes, dial.Agent)
		}
	}
	slices.SortFunc(nodes, strings.Compare)
	for _, node := range slices.Compact(nodes) {
		if node != "" {
			e.Agents = append(e.Agents, r.agentState(node))
		}
	}
	return e, nil
}

// A trace collects an attempt's steps. A nil trace collects nothing.
type trace struct {
	mu    sync.Mutex // guards steps and what they point to
	steps []*Step
}

// restart forgets a round that ended in a wait.
func (t *trace) restart() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.steps = nil
}

func (t *trace) decided(d Destination, request *sdk.Request, answers []policy.Step) *Step {
	step := &Step{Destination: d, InClusterCIDR: request.InClusterCIDR, CIDRNode: request.CIDRNode.Name}
	for _, from := range answers {
		answer := Answer{Module: from.Module, Monitor: from.Monitor, Seconds: from.Took.Seconds()}
		if from.Err != nil {
			answer.Error = from.Err.Error()
		} else {
			answer.Action, answer.Decision = from.Decision.Action.String(), from.Decision.String()
		}
		step.Answers = append(step.Answers, answer)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.steps) < maxSteps {
		t.steps = append(t.steps, step)
	}
	return step
}

func (t *trace) dialled(step *Step, route Route, began time.Time, f *Failure) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	step.Dials = append(step.Dials, Dial{Route: route, Failure: f, Seconds: time.Since(began).Seconds()})
}

// snapshot copies, since the losers of a race may still be adding to the steps.
func (t *trace) snapshot() []Step {
	t.mu.Lock()
	defer t.mu.Unlock()
	steps := make([]Step, len(t.steps))
	for i, step := range t.steps {
		steps[i] = *step
		steps[i].Dials = slices.Clone(step.Dials)
	}
	return steps
}
