package agent

import (
	"context"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/failover"
	"github.com/postern-project/postern/host/pki"
)

// certificateCache is how long client-go goes on using a certificate file that it has read.
const certificateCache = time.Second

// A Reload asks the node's programs to take up the files of a later step in a rotation of the CAs.
type Reload struct {
	// Restart is false if the only change is one more CA to trust.
	Restart bool
	// Done is for the receiver to close.
	Done chan<- struct{}
}

// Reloads must be read by whatever runs the kubelet.
func (n *Node) Reloads() <-chan Reload { return n.reloads }

// noteStep takes the step that a server says nodes should be at.
func (n *Node) noteStep(step pki.Step) {
	if step > n.identity.Load().CAStep {
		n.behind.Store(true)
		background.Wake(n.stepChanged)
	}
}

// followRotation fetches each step's certificates, has the programs use them, and then tells a server, until ctx ends.
// Applied is the step of the files that the programs start with.
func (n *Node) followRotation(ctx context.Context, applied pki.Step, local *failover.Balancer) {
	for {
		if n.report(applied) || n.behind.Load() {
			n.behind.Store(false)
			_ = n.enrolUntil(ctx, nil)
		}
		if step := n.identity.Load().CAStep; step != applied && ctx.Err() == nil {
			n.log.Info("Taking up the cluster's new CAs", "step", step)
			n.reload(ctx, step != applied+1 || step.Stage() != pki.Trusting, local)
			applied = step
			continue
		}
		select {
		case <-ctx.Done():
			return
		case <-n.stepChanged:
		}
	}
}

// report has later joins say that step is in force, and returns whether that is news.
func (n *Node) report(step pki.Step) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	was := *n.request.CAStep
	n.request.CAStep = &step
	return was != step
}

func (n *Node) reload(ctx context.Context, restart bool, local *failover.Balancer) {
	// A connection to the API keeps the certificate that it was opened with.
	if restart && background.Pause(ctx, certificateCache) {
		local.Reconnect()
	}
	if n.request.Node.TunnelOnly {
		return
	}
	// From the cache, the restarted kubelet would get its pods' old tokens again.
	if restart && n.offline != nil {
		n.offline.AwaitOnline(ctx)
	}
	done := make(chan struct{})
	select {
	case n.reloads <- Reload{Restart: restart, Done: done}:
	case <-ctx.Done():
	}
	select {
	case <-done:
	case <-ctx.Done():
	}
}
