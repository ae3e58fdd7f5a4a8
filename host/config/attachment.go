package config

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

// The keys that an attached process reads, beside those of the sections Egress and Attachment.
var (
	attachedAgentKeys = []string{
		"data-dir", "debug", "log-format", "token", "token-file", "server", "metrics-address", "enable-pprof", "tunnel-resume-timeout",
		"node-name", "node-ip", "node-external-ip", "node-internal-dns", "node-external-dns", "egress-allow", "disable-kubelet",
	}
	attachedServerKeys = []string{
		"data-dir", "debug", "log-format", "token", "token-file", "metrics-address", "enable-pprof", "tunnel-resume-timeout",
		"node-name", "node-ip", "node-external-ip", "node-internal-dns", "node-external-dns", "disable-agent",
		"bind-address", "supervisor-port", "advertise-address", "tls-san", "agent-token", "agent-token-file",
		"cluster-cidr", "service-cidr", "certificate-lifetime",
	}
)

// forgetDefaultNetworks drops defaults that would only be guesses about another's cluster.
func (c *Config) forgetDefaultNetworks() {
	if !c.IsSet("cluster-cidr") {
		c.ClusterCIDR = nil
	}
	if !c.IsSet("service-cidr") {
		c.ServiceCIDR = nil
	}
}

// defaultToSupervisorPort mends a server given as a bare host, which otherwise means the API's port.
func (c *Config) defaultToSupervisorPort() {
	const apiPort = ":6443"
	host, defaulted := strings.CutSuffix(c.Server, apiPort)
	if c.Attached() && defaulted && !strings.Contains(c.given["server"].Values[0].Text, apiPort) {
		c.Server = fmt.Sprintf("%s:%d", host, attachedSupervisorPort)
	}
}

func (c *Config) validateAttachment(refuse refuser) {
	c.warnOfOtherMode()
	if !c.Attached() {
		return
	}
	together := func(a, b, valueA, valueB string) {
		if (valueA == "") != (valueB == "") {
			refuse(c.firstSet(a, b), "set both %s and %s, or neither", a, b)
		}
	}
	if c.Role == RoleAgent {
		together("client-cert-file", "client-key-file", c.ClientCertFile, c.ClientKeyFile)
		if c.Token+c.TokenFile+c.ServiceAccountTokenFile+c.ClientCertFile == "" && !c.source.elsewhere {
			refuse("kubeconfig", "an attached agent must prove its node; set service-account-token-file, client-cert-file, token or token-file")
		}
		return
	}
	together("tls-cert-file", "tls-key-file", c.TLSCertFile, c.TLSKeyFile)
	together("egress-cert-file", "egress-key-file", c.EgressCertFile, c.EgressKeyFile)
	if c.ClusterReset {
		refuse("cluster-reset", "an attached server has no datastore to reset; remove this key or kubeconfig")
	}
	for _, name := range []string{"egress-cert-file", "egress-client-ca-file", "egress-client-name"} {
		if c.IsSet(name) && c.EgressListen == "" {
			c.warnf("%s has no effect until egress-listen is set", c.given[name].At.about(name))
		}
	}
	if c.EgressRelaySelector != "" && !c.EgressRelay {
		c.warnf("%s has no effect until egress-relay is true", c.given["egress-relay-selector"].At.about("egress-relay-selector"))
	}
}

// warnOfOtherMode names each key that only a managed, or only an attached, process reads.
func (c *Config) warnOfOtherMode() {
	read := attachedServerKeys
	if c.Role == RoleAgent {
		read = attachedAgentKeys
	}
	for _, k := range keys {
		if !c.IsSet(k.name) || !k.appliesTo(c.Role) || k.name == "kubeconfig" {
			continue
		}
		switch about, ours := c.given[k.name].At.about(k.name), k.section == "Attachment"; {
		case ours && !c.Attached():
			c.warnf("%s is ignored: it is for attached mode, and kubeconfig is not set", about)
		case ours && k.forAgent && c.Role != RoleAgent:
			c.warnf("%s is ignored: only an agent uses it", about)
		case !ours && c.Attached() && k.section != "Egress" && !slices.Contains(read, k.name):
			c.warnf("%s is ignored: with kubeconfig set, Postern runs only the tunnels", about)
		}
	}
}

func checkSelector(text string) error {
	if _, err := labels.Parse(text); err != nil {
		return fmt.Errorf("%s is not a label selector such as node-restriction.kubernetes.io/relay=true", quote(text))
	}
	return nil
}

func checkAccount(text string) error {
	namespace, name, _ := strings.Cut(text, "/")
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("%s is not NAMESPACE/NAME, such as postern-system/postern-agent", quote(text))
	}
	return nil
}
