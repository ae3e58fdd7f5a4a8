// Command allow-list denies every connection that no rule allows, but for those to kubelets.
package main

import (
	"errors"
	"slices"
	"strconv"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/settings"
)

// Settings holds the rules. Without any, the cluster's pods are allowed and nothing else.
type Settings struct {
	Rules []Rule `json:"rules"`
}

// Rule allows either pods, by Namespaces and Labels, or addresses, by Networks and Hosts.
type Rule struct {
	Namespaces []string          `json:"namespaces"` // "*" is any
	Labels     map[string]string `json:"labels"`     // the pod must have them all
	Networks   settings.Networks `json:"networks"`
	Hosts      settings.Domains  `json:"hosts"`
	Ports      settings.Ports    `json:"ports"` // any, if left out

	labels sdk.Labels
}

func init() {
	settings.Register(newPolicy)
	sdk.ReuseRequests()
}

func newPolicy(s Settings) (sdk.Policy, error) {
	if s.Rules == nil {
		sdk.Log(sdk.LevelWarn, "no rules are set, so every pod is allowed and nothing outside the cluster")
		s.Rules = []Rule{{Namespaces: []string{"*"}}}
	}
	for i := range s.Rules {
		rule := &s.Rules[i]
		if problem := rule.problem(); problem != "" {
			return nil, errors.New("rule " + strconv.Itoa(i+1) + " " + problem)
		}
		rule.labels = sdk.NewLabels(rule.Labels)
	}
	return s.decide, nil
}

func (rule *Rule) problem() string {
	pods, addresses := len(rule.Namespaces) > 0, len(rule.Networks)+len(rule.Hosts) > 0
	switch {
	case len(rule.Labels) > 0 && !pods:
		return `has labels but no namespaces; for any, write namespaces: ["*"]`
	case !pods && !addresses:
		return "needs namespaces, networks or hosts"
	case pods && addresses:
		return "mixes namespaces with networks or hosts; make it two rules"
	case rule.Ports != nil && len(rule.Ports) == 0:
		return "has an empty list of ports; for any, leave it out"
	}
	return ""
}

func (s Settings) decide(r *sdk.Request) sdk.Decision {
	switch {
	case r.Kind == sdk.KindKubelet && r.Service.Name == "":
		// For logs and exec. Whoever writes a Service's endpoints gets no such pass.
		return sdk.Pass()
	case r.Kind == sdk.KindService && r.Mode != sdk.ModeDisabled:
		// Each endpoint is judged in its turn.
		return sdk.Pass()
	}
	for i := range s.Rules {
		if s.Rules[i].allows(r) {
			return sdk.Pass()
		}
	}
	if r.Kind == sdk.KindOther && !r.IP.IsValid() && slices.ContainsFunc(s.Rules, func(rule Rule) bool { return len(rule.Networks) > 0 && rule.hasPort(r.Port) }) {
		// To pass would let a later policy tunnel the name, whose addresses nobody would judge.
		return sdk.Direct("resolved on the server, so that each address is judged")
	}
	if r.Kind == sdk.KindOther && r.InClusterCIDR {
		// It may be an allowed pod that the server is about to hear of.
		return sdk.Unavailable("no known pod has this address, and no rule allows it")
	}
	return sdk.Deny("no rule allows " + describe(r) + " on port " + strconv.Itoa(int(r.Port)))
}

func (rule *Rule) allows(r *sdk.Request) bool {
	switch {
	case !rule.hasPort(r.Port):
		return false
	case rule.Networks.Contains(r.IP), rule.Hosts.Contains(r.Host):
		return true
	case r.Kind == sdk.KindService:
		return rule.selects(r.Service.Namespace, r.Service.Labels)
	}
	return r.Pod.Name != "" && rule.selects(r.Pod.Namespace, r.Pod.Labels)
}

func (rule *Rule) hasPort(port uint16) bool { return rule.Ports == nil || rule.Ports.Contains(port) }

func (rule *Rule) selects(namespace string, labels sdk.Labels) bool {
	return (slices.Contains(rule.Namespaces, namespace) || slices.Contains(rule.Namespaces, "*")) && labels.Contains(rule.labels)
}

func describe(r *sdk.Request) string {
	switch {
	case r.Pod.Name != "":
		return "pod " + r.Pod.Namespace + "/" + r.Pod.Name
	case r.Kind == sdk.KindService:
		return "Service " + r.Service.Namespace + "/" + r.Service.Name
	case r.IP.IsValid():
		return r.IP.String()
	}
	return r.Host
}

func main() {}
