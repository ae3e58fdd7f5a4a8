//go:build !tunnelonly

package join

import (
	"github.com/postern-project/postern/host/internal/rotation"
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/tunnel"
)

// rotatingNodes leads the nodes through a rotation of the CAs.
type rotatingNodes struct {
	registry *admit.Registry
	agents   *tunnel.Server
	told     pki.Step // OnChange calls one at a time
}

func followRotation(r *admit.Registry, agents *tunnel.Server) rotation.Nodes {
	n := &rotatingNodes{registry: r, agents: agents}
	r.Rotation.Copy().OnChange(func(string) { n.tell(r.Rotation.Cached().Value.Nodes) })
	return n
}

func (n *rotatingNodes) tell(step pki.Step) {
	if step == n.told {
		return
	}
	n.told = step
	n.agents.AnnounceCredentials(int(step))
	for _, node := range n.List() {
		// A session outlasts its certificate, and this one may be that of whoever has the old key.
		if step.Stage() == pki.Settled && node.Connected && node.Step < step-1 {
			n.agents.Evict(node.Name, "its certificate is from a CA that was dropped")
		}
	}
}

// List implements rotation.Nodes.
func (n *rotatingNodes) List() (nodes []rotation.Node) {
	for _, record := range n.registry.Records.Values() {
		_, connected := n.agents.Agent(record.Node.Name)
		nodes = append(nodes, rotation.Node{Name: record.Node.Name, Step: record.CAStep, Follows: record.FollowsCAs, Connected: connected})
	}
	return nodes
}
