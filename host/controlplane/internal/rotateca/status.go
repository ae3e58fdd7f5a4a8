package rotateca

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/rotation"
	"github.com/postern-project/postern/host/pki"
)

const (
	// nameEvery is how often a command that waits says for which nodes.
	nameEvery = 15 * time.Second
	maxNamed  = 10
)

// Status needs no quorum.
func (s *Server) Status(context.Context, struct{}) (certificates.CAStatus, error) {
	return s.status(), nil
}

func (s *Server) status() certificates.CAStatus {
	state, step := s.record.Cached().Value, s.p.Authorities.Step()
	status := certificates.CAStatus{Stage: stageOf(step), Rotations: state.Done.Rotations(), Lagging: lagging(s.p.Nodes.List(), state.Nodes)}
	if step == state.Done {
		status.Stage = certificates.CASettled
	}
	return status
}

// Report is silent unless there is something left to do.
func (s *Server) Report(context.Context) (items []health.Item) {
	status := s.status()
	if status.Stage != certificates.CASettled {
		items = append(items, health.Item{Name: "stage", Detail: fmt.Sprintf("%s; unless it is running, finish with: postern certificate rotate-ca", status.Stage)})
	}
	if len(status.Lagging) > 0 {
		items = append(items, health.Item{Name: "nodes", Detail: "the new CAs have not reached " + describe(status.Lagging)})
	}
	return items
}

func stageOf(step pki.Step) certificates.CAStage {
	return map[pki.Stage]certificates.CAStage{
		pki.Trusting: certificates.CATrusting, pki.Reissuing: certificates.CAReissuing, pki.Settled: certificates.CADropping,
	}[step.Stage()]
}

func lagging(nodes []rotation.Node, step pki.Step) []certificates.LaggingNode {
	lag := []certificates.LaggingNode{}
	for _, node := range nodes {
		reason := "its programs have yet to restart"
		switch {
		case node.Step >= step:
			continue
		case !node.Follows && !node.Connected:
			reason = "offline, and last seen with an older postern"
		case !node.Follows:
			reason = "its postern is too old; upgrade it"
		case !node.Connected:
			reason = "offline"
		}
		lag = append(lag, certificates.LaggingNode{Name: node.Name, Reason: reason})
	}
	return lag
}

func describe(lag []certificates.LaggingNode) string {
	var names []string
	for _, node := range lag[:min(len(lag), maxNamed)] {
		names = append(names, fmt.Sprintf("%s (%s)", node.Name, node.Reason))
	}
	if len(lag) > maxNamed {
		names = append(names, fmt.Sprintf("and %d more, which rotate-ca --status lists", len(lag)-maxNamed))
	}
	return strings.Join(names, ", ")
}
