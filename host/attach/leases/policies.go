package leases

import (
	"encoding/json"

	"github.com/postern-project/postern/host/policy"
)

// policiesAnnotation holds a server's policy.Report, as JSON.
const policiesAnnotation = "postern.io/policies"

// policyPeers lets attached servers compare their policies.
type policyPeers struct{ roster *Roster }

func newPolicyPeers(r *Roster, chain *policy.Chain) policy.Peers {
	r.chain = chain
	return policyPeers{r}
}

func (p policyPeers) Reports() map[string]*policy.Report {
	p.roster.mu.Lock()
	defer p.roster.mu.Unlock()
	reports := map[string]*policy.Report{}
	for id, peer := range p.roster.peers {
		var report *policy.Report
		if json.Unmarshal([]byte(peer.policies), &report) == nil {
			reports[id] = report
		}
	}
	return reports
}

func (r *Roster) ownPolicies() string {
	if r.chain == nil {
		return ""
	}
	text, _ := json.Marshal(r.chain.Report())
	return string(text)
}
