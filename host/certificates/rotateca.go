package certificates

import (
	"time"

	"github.com/postern-project/postern/host/pki"
)

// A managed server's admin routes for its CAs.
const (
	// RotateCAPath takes a CAOrder, and streams lines of progress.
	RotateCAPath = "/v1/certificates/rotate-ca"
	// CAStatusPath answers with a CAStatus.
	CAStatusPath = "/v1/certificates/rotate-ca/status"
)

// CAOrder begins a rotation of the CAs, or carries on with the one that is unfinished.
type CAOrder struct {
	// Given holds the operator's own new CAs. The rest are made.
	Given pki.Bundle `json:"given,omitempty"`
	// Force goes on without the nodes that lag.
	Force bool `json:"force,omitempty"`
	// Timeout bounds each wait for the nodes.
	Timeout time.Duration `json:"timeout"`
	// Grace is how long the old CAs stay trusted once the nodes have new certificates.
	Grace time.Duration `json:"grace"`
}

// CAStage says how far a rotation has got.
type CAStage string

// The stages, in their order.
const (
	CATrusting  CAStage = "trusting"
	CAReissuing CAStage = "reissuing"
	CADropping  CAStage = "dropping"
	CASettled   CAStage = "settled"
)

// CAStatus is where the cluster stands.
type CAStatus struct {
	Stage CAStage `json:"stage"`
	// Rotations counts those that were finished.
	Rotations int           `json:"rotations"`
	Lagging   []LaggingNode `json:"lagging"`
}

// A LaggingNode has yet to take the step that nodes were last asked to.
type LaggingNode struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}
