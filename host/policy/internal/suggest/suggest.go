// Package suggest writes settings for the allow-list example that admit given requests.
package suggest

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/postern-project/postern/sdk"
)

// changingLabels differ between the pods of one workload, or between its rollouts and releases.
var changingLabels = []string{
	"pod-template-hash", "pod-template-generation", "controller-revision-hash", "rollouts-pod-template-hash",
	"statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index",
	"controller-uid", "job-name", "batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index",
	"app.kubernetes.io/version", "helm.sh/chart", "chart",
}

// Rule is one of allow-list's rules.
type Rule struct {
	Namespaces []string          `json:"namespaces,omitempty" yaml:"namespaces,omitempty,flow"`
	Labels     map[string]string `json:"labels,omitempty"     yaml:"labels,omitempty,flow"`
	Networks   []string          `json:"networks,omitempty"   yaml:"networks,omitempty,flow"`
	Hosts      []string          `json:"hosts,omitempty"      yaml:"hosts,omitempty,flow"`
	Ports      []uint16          `json:"ports"                yaml:"ports,flow"`
}

// Rules returns one rule for each workload, name and address, with the ports that were asked of it.
func Rules(requests []*sdk.Request) []Rule {
	byTarget := map[string]Rule{}
	for _, r := range requests {
		rule, needed := target(r)
		if !needed {
			continue
		}
		key, _ := json.Marshal(rule)
		rule.Ports = append(byTarget[string(key)].Ports, r.Port)
		byTarget[string(key)] = rule
	}
	// Never nil, which allow-list takes for "every pod".
	rules := []Rule{}
	for _, key := range slices.Sorted(maps.Keys(byTarget)) {
		rule := byTarget[key]
		slices.Sort(rule.Ports)
		rule.Ports = slices.Compact(rule.Ports)
		rules = append(rules, rule)
	}
	return rules
}

func target(r *sdk.Request) (rule Rule, needed bool) {
	_, notAddress := netip.ParseAddr(r.Host)
	switch {
	case r.Kind == sdk.KindKubelet && r.Service.Name == "", r.Kind == sdk.KindService && r.Mode != sdk.ModeDisabled:
		return rule, false // allow-list passes these
	case r.Kind == sdk.KindService:
		return workload(r.Service.Namespace, r.Service.Labels), true
	case r.Pod.Name != "" && r.IP.IsValid():
		return workload(r.Pod.Namespace, r.Pod.Labels), true
	case notAddress != nil:
		// What is no DNS name may mean more in a rule, as * does, or be refused there.
		name := strings.ToLower(strings.TrimSuffix(r.Host, "."))
		return Rule{Hosts: []string{name}}, len(validation.IsDNS1123Subdomain(strings.ReplaceAll(name, "_", "a"))) == 0
	case r.Kind == sdk.KindOther && r.InClusterCIDR:
		return rule, false // a pod that was not known yet; any pod may get its address next
	}
	return Rule{Networks: []string{r.IP.String()}}, r.IP.IsValid()
}

func workload(namespace string, labels sdk.Labels) Rule {
	lasting := maps.Collect(labels.All())
	for _, name := range changingLabels {
		delete(lasting, name)
	}
	return Rule{Namespaces: []string{namespace}, Labels: lasting}
}
