package condition

import (
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const conditionType corev1.NodeConditionType = "TunnelConnected"

const partlyConnected = "PartlyConnected"

var messages = map[state]string{
	connected:      "The agent holds a tunnel to the control plane",
	noAgent:        "No agent has connected for this Node; check that postern agent runs there under this node-name, and can reach a server",
	agentStopped:   "The agent was stopped; start postern agent on the node",
	linkSilent:     "The agent stopped answering heartbeats; check the node's power and its link",
	connectionLost: "The agent's connection broke, and it has not returned; read the log of postern agent on the node",
	evicted:        "A server ended the tunnel because the node's credentials no longer hold; read the log of postern agent on the node",
}

// justConnected is the time in which an agent that has reached one server is still dialling the others.
func justConnected(now time.Time, have corev1.NodeCondition) bool {
	return have.Status == corev1.ConditionTrue && now.Sub(have.LastTransitionTime.Time).Abs() < grace
}

// decide returns the condition that a Node should have, and
// false if the one that it has should stay. have is zero if it has none.
func decide(now time.Time, node string, have corev1.NodeCondition, reports []report) (want corev1.NodeCondition, change bool) {
	var (
		held, undecided bool
		lacking         []string
		cause           = noAgent
	)
	for _, r := range reports {
		switch s := r.Nodes[node]; s {
		case "":
		case connected:
			held = true
		case expected:
			undecided = true
		default:
			// A server that started after the loss knows no cause.
			if lacking = append(lacking, r.Server); s != noAgent {
				cause = s
			}
		}
	}
	want = corev1.NodeCondition{Type: conditionType, Status: corev1.ConditionTrue, Reason: string(connected), Message: messages[connected]}
	switch {
	case held && undecided && have.Status == corev1.ConditionTrue:
		return have, false
	case held && len(lacking) > 0 && have.Status == corev1.ConditionTrue && !justConnected(now, have):
		want.Reason = partlyConnected
		want.Message = "The agent has no tunnel to " + strings.Join(lacking, ", ") + ", so requests through there fail; it must reach every server"
	case held:
	case undecided || len(lacking) == 0 || have.Status == corev1.ConditionFalse:
		return have, false
	default:
		want.Status, want.Reason, want.Message = corev1.ConditionFalse, string(cause), messages[cause]
	}
	want.LastHeartbeatTime, want.LastTransitionTime = metav1.NewTime(now), metav1.NewTime(now)
	if want.Status == have.Status {
		want.LastTransitionTime = have.LastTransitionTime
	}
	return want, want.Status != have.Status || want.Reason != have.Reason || want.Message != have.Message
}
