package config

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/internal/cmdline"
)

// An argCheck holds one program's *-arg entries against what Postern depends on. A flag that cannot work is refused,
// and one that works only with the operator's own arrangements gets a warning. Where a flag can hold the user's value
// beside Postern's, the package that starts the program merges the two, and nothing is said here.
type argCheck struct {
	config *Config
	key    string
	flags  cmdline.Flags
	fault  refuser
}

func (c *Config) argCheck(key string, entries []string, refuse refuser) argCheck {
	return argCheck{c, key, cmdline.Parse(entries), refuse}
}

// refuse rejects those of the flags that are given.
func (a argCheck) refuse(why string, names ...string) {
	for _, name := range names {
		if a.flags.Has(name) {
			a.fault(a.key, "%s %s", name, why)
		}
	}
}

func (a argCheck) warn(why string, names ...string) {
	for _, name := range names {
		if a.flags.Has(name) {
			a.config.warnf("%s: %s %s", a.config.given[a.key].At.about(a.key), name, why)
		}
	}
}

// only rejects the flag with any value but those allowed.
func (a argCheck) only(name, why string, allowed ...string) {
	if !slices.Contains(allowed, a.flags.Value(name)) {
		a.refuse(why, name)
	}
}

// is reports whether a boolean flag is given with this value.
func (a argCheck) is(name string, want bool) bool {
	value, err := strconv.ParseBool(a.flags.Value(name))
	return err == nil && value == want
}

// sameNetworks rejects a flag that lists other networks than the key does.
func (a argCheck) sameNetworks(name, key string, networks []netip.Prefix) {
	if !slices.EqualFunc(a.flags.List(name), networks, func(text string, network netip.Prefix) bool {
		given, err := netip.ParsePrefix(strings.TrimSpace(text))
		return err == nil && given.Masked() == network.Masked()
	}) {
		a.refuse("differs from the networks that Postern routes; set the key "+key+" instead", name)
	}
}

const ownCredentials = "replaces the credentials that Postern issues and renews; that is now up to you"

func (c *Config) validateArgs(refuse refuser) {
	if c.Attached() {
		return
	}
	if c.Role != RoleAgent {
		c.checkAPIServerArgs(c.argCheck("kube-apiserver-arg", c.KubeAPIServerArg, refuse))
		if !c.DisableControllerManager {
			c.checkManagerArgs(c.argCheck(c.firstSet("kube-controller-arg", "kube-controller-manager-arg"), c.KubeControllerManagerArg, refuse))
		}
		c.argCheck("kube-scheduler-arg", c.KubeSchedulerArg, refuse).warn(ownCredentials, "kubeconfig", "master", "authentication-kubeconfig", "authorization-kubeconfig")
	}
	if c.DisableAgent || c.DisableKubelet {
		return
	}
	c.validateRuntime(refuse)
	c.checkKubeletArgs(c.argCheck("kubelet-arg", c.KubeletArg, refuse))
	if proxy := c.argCheck("kube-proxy-arg", c.KubeProxyArg, refuse); !c.DisableKubeProxy {
		proxy.only("hostname-override", "would not match the Node; set node-name instead", c.NodeName)
		proxy.warn(ownCredentials, "kubeconfig", "master")
	}
}

func (c *Config) checkAPIServerArgs(a argCheck) {
	public, dialled := strconv.Itoa(c.HTTPSListenPort), "127.0.0.1"
	if c.SupervisorPort != c.HTTPSListenPort {
		a.only("secure-port", "is not the port that nodes are given; set https-listen-port instead", public)
		if c.BindAddress.IsValid() && !c.BindAddress.IsUnspecified() {
			dialled = c.BindAddress.String()
		}
	} else if port, err := strconv.ParseUint(a.flags.Value("secure-port"), 10, 16); err != nil || port == 0 || int(port) == c.HTTPSListenPort {
		a.refuse("must be a port other than https-listen-port, which is the one to set for clients", "secure-port")
	}
	a.only("bind-address", "would hide the API server from Postern; set the key bind-address instead", dialled, "0.0.0.0", "::")
	a.warn("does not change where nodes and pods reach this server; set the key advertise-address instead", "advertise-address")
	a.only("endpoint-reconciler-type", "would compete with Postern for the endpoints of the kubernetes Service; remove it", "none")
	a.sameNetworks("service-cluster-ip-range", "service-cidr", c.ServiceCIDR)

	etcd := []string{"etcd-servers", "etcd-cafile", "etcd-certfile", "etcd-keyfile"}
	if len(c.DatastoreEndpoint) == 0 {
		a.refuse("would part the API server from the embedded etcd and its snapshots; for an external etcd set the datastore-* keys", etcd...)
	} else {
		a.warn("applies to the API server alone; Postern's own records stay at datastore-endpoint", etcd...)
	}
	a.refuse("replaces the certificate that nodes trust; add names with tls-san, or a second certificate with tls-sni-cert-key", "tls-cert-file", "tls-private-key-file")
	a.warn(ownCredentials, "kubelet-client-certificate", "kubelet-client-key", "proxy-client-cert-file", "proxy-client-key-file")
	for _, name := range []string{"client-ca-file", "requestheader-client-ca-file"} {
		if a.flags.Value(name) == "" {
			a.refuse("is empty, so the cluster's own certificates would be refused; name a file, or remove it", name)
		}
	}
	if a.flags.Value("kubelet-certificate-authority") == "" {
		a.warn("is empty, so any node can answer for another's kubelet", "kubelet-certificate-authority")
	}

	const unrestricted = "would let any node change other nodes and their pods"
	if slices.Contains(a.flags.List("disable-admission-plugins"), "NodeRestriction") {
		a.refuse("with NodeRestriction "+unrestricted+"; take it out of the list", "disable-admission-plugins")
	}
	a.refuse("would drop NodeRestriction; use enable-admission-plugins", "admission-control")
	if slices.Contains(a.flags.List("authorization-mode"), "AlwaysAllow") {
		a.warn("with AlwaysAllow lets every node and pod do anything", "authorization-mode")
	}
	const noRevocation = "takes the list of authorizers from Postern, so no node can be revoked"
	a.warn(noRevocation, "authorization-config")
	if slices.ContainsFunc(a.flags.List("authorization-mode"), func(mode string) bool { return mode != "Node" && mode != "RBAC" }) {
		a.warn(noRevocation, "authorization-mode")
	}
	a.warn("takes the keys for Secrets from Postern, so postern secrets-encrypt changes nothing", "encryption-provider-config", "encryption-provider-config-automatic-reload")
	c.checkAPIServerFiles(a)
}

// checkAPIServerFiles leaves a file that it cannot read to the API server, since it may be on another host.
func (c *Config) checkAPIServerFiles(a argCheck) {
	type authorizer struct{ Type string }
	if file, err := cmdline.ReadConfig[struct{ Authorizers []authorizer }](a.flags.Value("authorization-config")); err == nil {
		for _, needed := range []string{"Node", "RBAC"} {
			if !slices.Contains(file.Authorizers, authorizer{needed}) {
				a.refuse("lacks an authorizer of type "+needed+", which the cluster's own programs need; add it to the file", "authorization-config")
			}
		}
	}
	type selection struct {
		Name       string
		Connection struct {
			Transport struct {
				UDS struct {
					Name string `yaml:"udsName"`
				}
			}
		}
	}
	const name = "egress-selector-config-file"
	file, err := cmdline.ReadConfig[struct {
		Selections []selection `yaml:"egressSelections"`
	}](a.flags.Value(name))
	toEgressSocket := func(name string) bool {
		return slices.ContainsFunc(file.Selections, func(s selection) bool { return s.Name == name && s.Connection.Transport.UDS.Name == c.EgressSocket })
	}
	if toEgressSocket("controlplane") {
		a.warn("sends the controlplane selection to egress-socket, where a node can attract it; send it to egress-controlplane-socket", name)
	}
	switch {
	case toEgressSocket("cluster"):
	case c.EgressSelectorMode == ModeDisabled:
		a.warn("takes the API server's connections past Postern, so no policy sees them", name)
	case err != nil && c.source.elsewhere && a.flags.Value(name) != "":
		a.refuse("cannot be read here, and must send the cluster selection to egress-socket; remove it, or check on the server itself", name)
	default:
		a.refuse("would take the API server's connections past the tunnels; remove it, or set egress-selector-mode to disabled", name)
	}
}

func (c *Config) checkManagerArgs(a argCheck) {
	a.warn(ownCredentials, "kubeconfig", "master", "authentication-kubeconfig", "authorization-kubeconfig")
	a.warn("signs tokens that are valid only if kube-apiserver-arg has the same service-account-key-file", "service-account-private-key-file")
	if a.is("use-service-account-credentials", false) && !a.flags.Has("kubeconfig") {
		a.refuse("is off, which would leave the controllers without their permissions; remove it", "use-service-account-credentials")
	}
	if a.flags.Value("root-ca-file") == "" {
		a.refuse("is empty, so pods could not verify the API server; name a file, or remove it", "root-ca-file")
	}
	a.refuse("cannot be combined with the signers that Postern sets; use the flags of one signer, such as cluster-signing-kubelet-serving-cert-file",
		"cluster-signing-cert-file", "cluster-signing-key-file")
	a.sameNetworks("cluster-cidr", "cluster-cidr", c.ClusterCIDR)
	a.sameNetworks("service-cluster-ip-range", "service-cidr", c.ServiceCIDR)

	off := ""
	controllers := a.flags.List("controllers")
	lists := func(names ...string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return slices.Contains(controllers, name) })
	}
	switch {
	case a.is("allocate-node-cidrs", false):
		off = "allocate-node-cidrs"
	case len(controllers) > 0 && (lists("-nodeipam", "-node-ipam-controller") || !lists("*", "nodeipam", "node-ipam-controller")):
		off = "controllers"
	default:
		c.checkNodeNetworkSize(a)
	}
	if c.FlannelBackend != "none" {
		a.refuse("would leave nodes without a part of cluster-cidr, which the pod network needs; remove it, or set flannel-backend to none", off)
	}
}

// checkNodeNetworkSize refuses what would make the controller manager exit, or give no node a network.
func (c *Config) checkNodeNetworkSize(a argCheck) {
	const maskFlag, maxIPv6Split = "node-cidr-mask-size", 16
	if len(c.ClusterCIDR) > 1 {
		a.refuse("cannot serve two families; use "+maskFlag+"-ipv4 and "+maskFlag+"-ipv6", maskFlag)
	}
	for _, network := range c.ClusterCIDR {
		name, fallback := maskFlag+"-ipv4", "24"
		if network.Addr().Is6() {
			name, fallback = maskFlag+"-ipv6", "64"
		}
		mask, err := strconv.Atoi(cmp.Or(a.flags.Value(name), a.flags.Value(maskFlag), fallback))
		key := c.firstSet("cluster-cidr", a.key)
		switch {
		case err != nil || mask > network.Addr().BitLen():
			a.refuse("is not the length of a network prefix, such as "+fallback, name, maskFlag)
		case network.Bits() > mask:
			a.fault(key, "%s is smaller than the /%d that each node gets; widen cluster-cidr, or add a longer %s to %s", network, mask, name, a.key)
		case network.Addr().Is6() && mask-network.Bits() > maxIPv6Split:
			a.fault(key, "%s holds more of each node's /%d than Kubernetes can track; use a /%d or longer as cluster-cidr", network, mask, mask-maxIPv6Split)
		}
	}
}
