package sdk

import (
	"strconv"
	"strings"
	"time"
)

// Decision is a policy's answer. Make one with [Pass], [Direct], [Deny],
// [Unavailable], [Tunnel], [TunnelAny] or [Relay]. The zero value passes.
type Decision struct {
	Action Action
	// Reason is shown in logs and, when the connection fails, by kubectl. The
	// host keeps one line of up to 200 bytes.
	Reason string
	// Node names the node for ActionTunnel.
	Node string
	// Selector is a Kubernetes label selector over nodes, for ActionTunnelAny.
	// The empty selector matches every node.
	Selector string
	// Fallback lets the host dial directly if the tunnel cannot be used.
	Fallback bool
	// Limit, unless it is zero, has the host deny requests that come too fast.
	Limit Limit
}

// Limit is a rate that the host counts for a module, across all its instances.
// Each server counts for itself.
type Limit struct {
	// Key tells apart what is counted, such as a namespace. Up to 256 bytes.
	Key string
	// Count requests may come at once, and Count more in each Per.
	Count uint32
	Per   time.Duration
}

// String describes the rate, as in "10 per 1m0s for default".
func (l Limit) String() string {
	text := strconv.FormatUint(uint64(l.Count), 10) + " per " + l.Per.String()
	if l.Key != "" {
		text += " for " + l.Key
	}
	return text
}

// Action is what a decision asks of the host.
type Action uint8

// The actions. The first answer other than ActionPass stands.
const (
	ActionPass Action = iota
	ActionDirect
	ActionDeny
	ActionUnavailable
	ActionTunnel
	ActionTunnelAny
	ActionRelay
)

// String returns the name that case files, logs and metrics use.
func (a Action) String() string {
	switch a {
	case ActionPass:
		return "pass"
	case ActionDirect:
		return "direct"
	case ActionDeny:
		return "deny"
	case ActionUnavailable:
		return "unavailable"
	case ActionTunnel:
		return "tunnel"
	case ActionTunnelAny:
		return "tunnel-any"
	case ActionRelay:
		return "relay"
	}
	return "action-" + strconv.Itoa(int(a))
}

// Pass leaves the decision to the next module.
func Pass() Decision { return Decision{} }

// Direct has the server dial the destination itself.
func Direct(reason string) Decision { return Decision{Action: ActionDirect, Reason: reason} }

// Deny refuses the connection with 403.
func Deny(reason string) Decision { return Decision{Action: ActionDeny, Reason: reason} }

// Unavailable says that there is no route yet. The host asks again as it learns
// more about the cluster, and answers 502 if that does not help in time.
func Unavailable(reason string) Decision {
	return Decision{Action: ActionUnavailable, Reason: reason}
}

// Tunnel has the named node's agent dial the destination. The agent still
// decides for itself whether it will.
func Tunnel(node, reason string) Decision {
	return Decision{Action: ActionTunnel, Node: node, Reason: reason}
}

// TunnelAny tunnels through any connected node that matches a Kubernetes label
// selector, such as "site=lab,!draining". The host spreads connections over the
// matching nodes and tries the next when one fails.
func TunnelAny(selector, reason string) Decision {
	return Decision{Action: ActionTunnelAny, Selector: selector, Reason: reason}
}

// Relay tunnels through an agent that offers to dial the destination in the
// place of its own node. It finds one only where [Request.CanRelay] is set.
func Relay(reason string) Decision { return Decision{Action: ActionRelay, Reason: reason} }

// AtMost returns a decision that holds for count requests with this key in each
// per. The host denies the rest. Pass().AtMost limits a rate and leaves the
// route to the next module.
func (d Decision) AtMost(count uint32, per time.Duration, key string) Decision {
	d.Limit = Limit{Key: key, Count: count, Per: per}
	return d
}

// OrDirect returns a tunnel decision that lets the host fall back to a direct
// dial. Each fallback is logged and counted.
func (d Decision) OrDirect() Decision {
	d.Fallback = true
	return d
}

// Matches reports whether d is the decision want, with want's reason somewhere
// in its own. Tests compare decisions this way.
func (d Decision) Matches(want Decision) bool {
	reasonFits := strings.Contains(d.Reason, want.Reason)
	d.Reason = want.Reason
	return reasonFits && d == want
}

// String describes the decision in one line.
func (d Decision) String() string {
	text := d.Action.String()
	if target := d.Node + d.Selector; target != "" {
		text += " " + target
	}
	if d.Fallback {
		text += " or direct"
	}
	if d.Limit != (Limit{}) {
		text += ", at most " + d.Limit.String()
	}
	if d.Reason != "" {
		text += ": " + d.Reason
	}
	return text
}
