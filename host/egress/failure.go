package egress

import (
	"fmt"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/plaintext"
)

// maxMessage bounds a cause and a cure, each of which may quote outside text.
const maxMessage = 600

// Reason is why a connection failed. One closed set feeds the status line, the
// logs, the metrics and postern explain.
type Reason string

// The reasons.
const (
	ReasonBadTarget    Reason = "bad-target"
	ReasonPolicyDenied Reason = "policy-denied"
	ReasonAgentRefused Reason = "agent-refused"
	ReasonNoAgent      Reason = "no-agent"
	ReasonNoRoute      Reason = "no-route"
	ReasonNoEndpoints  Reason = "no-endpoints"
	ReasonAmbiguous    Reason = "ambiguous"
	ReasonUnresolved   Reason = "unresolved"
	ReasonDialFailed   Reason = "dial-failed"
	ReasonNotReady     Reason = "not-ready"
	ReasonPolicyFailed Reason = "policy-failed"
	ReasonOverloaded   Reason = "overloaded"
	ReasonCanceled     Reason = "canceled"
	ReasonTimeout      Reason = "timeout"
)

var statuses = map[Reason]int{
	ReasonBadTarget:    http.StatusBadRequest,
	ReasonPolicyDenied: http.StatusForbidden,
	ReasonAgentRefused: http.StatusForbidden,
	ReasonNoAgent:      http.StatusBadGateway,
	ReasonNoRoute:      http.StatusBadGateway,
	ReasonNoEndpoints:  http.StatusBadGateway,
	ReasonAmbiguous:    http.StatusBadGateway,
	ReasonUnresolved:   http.StatusBadGateway,
	ReasonDialFailed:   http.StatusBadGateway,
	ReasonNotReady:     http.StatusServiceUnavailable,
	ReasonPolicyFailed: http.StatusServiceUnavailable,
	ReasonOverloaded:   http.StatusServiceUnavailable,
	ReasonCanceled:     http.StatusServiceUnavailable,
	ReasonTimeout:      http.StatusGatewayTimeout,
}

// Hop is the step of a connection at which it failed.
type Hop string

// The hops, in the order in which a connection takes them.
const (
	HopRequest       Hop = "request"
	HopIndex         Hop = "index"
	HopPolicy        Hop = "policy"
	HopDNS           Hop = "dns"
	HopServerToDest  Hop = "server-to-destination"
	HopServerToAgent Hop = "server-to-agent"
	HopAgent         Hop = "agent"
	HopAgentToDest   Hop = "agent-to-destination"
)

// Failure is the error of a connection that was not made. Cause and Cure are
// single printable lines.
type Failure struct {
	Status int    `json:"status"`
	Reason Reason `json:"reason"`
	Hop    Hop    `json:"hop"`
	Cause  string `json:"cause"`
	Cure   string `json:"cure,omitempty"`

	route Route // as far as it was known
	// retryFor is how long after the request a change in the cluster may still help.
	retryFor time.Duration
}

func fail(reason Reason, hop Hop, format string, args ...any) *Failure {
	return &Failure{Status: statuses[reason], Reason: reason, Hop: hop, Cause: plaintext.Line(fmt.Sprintf(format, args...), maxMessage)}
}

func (f *Failure) cure(format string, args ...any) *Failure {
	f.Cure = plaintext.Line(fmt.Sprintf(format, args...), maxMessage)
	return f
}

func (f *Failure) on(route Route) *Failure {
	f.route = route
	return f
}

func (f *Failure) retry(limit time.Duration) *Failure {
	f.retryFor = limit
	return f
}

// Error returns the status line without its protocol, which is all that kubectl shows.
func (f *Failure) Error() string {
	text := fmt.Sprintf("%d %s: %s", f.Status, http.StatusText(f.Status), f.Cause)
	if f.Cure != "" {
		text += "; " + f.Cure
	}
	return text
}

// severity orders the failures of one connection by how much they tell: a dial
// that went wrong, then a route that may yet appear, then a mere refusal.
func (f *Failure) severity() int {
	switch {
	case f.retryFor > 0:
		return 2
	case f.Reason == ReasonPolicyDenied:
		return 0
	case f.Reason == ReasonAgentRefused:
		return 1
	}
	return 3
}
