package controlplane

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/encryption"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/routes"
)

func (c *ControlPlane) apiServerDefaults(etcd datastore.Access) map[string]string {
	cfg, a := c.cfg, c.authorities
	bind := "::"
	if direct := c.ports.Direct(); c.ports.Inner.IsValid() || c.ports.Bind.IsValid() {
		bind = direct.Addr().String()
	}
	return map[string]string{
		"bind-address":      bind,
		"secure-port":       strconv.Itoa(int(c.ports.Direct().Port())),
		"advertise-address": c.ports.Advertised.String(),
		// Discovery documents, such as OIDC's, would name the inner port.
		"external-hostname": c.ports.Advertised.String(),
		// It would publish its inner port. Postern keeps those endpoints instead, one for each live server.
		"endpoint-reconciler-type": "none",
		// Otherwise open watches hold up a stop for a minute.
		"shutdown-watch-termination-grace-period": "2s",

		"etcd-servers":  strings.Join(etcd.Endpoints, ","),
		"etcd-cafile":   etcd.CAFile,
		"etcd-certfile": etcd.CertFile,
		"etcd-keyfile":  etcd.KeyFile,

		"tls-cert-file":            c.certs.serving.CertFile,
		"tls-private-key-file":     c.certs.serving.KeyFile,
		"client-ca-file":           a.Client.CertFile,
		"anonymous-auth":           "false",
		"authorization-mode":       "Node,RBAC",
		"enable-admission-plugins": "NodeRestriction",
		"allow-privileged":         "true",
		"profiling":                "false",

		"service-cluster-ip-range":         nodeinfo.JoinCIDRs(cfg.ServiceCIDR),
		"service-node-port-range":          cfg.ServiceNodePortRange,
		"service-account-issuer":           "https://kubernetes.default.svc." + cfg.ClusterDomain,
		"service-account-key-file":         a.ServiceKeyFile,
		"service-account-signing-key-file": a.ServiceKeyFile,

		"egress-selector-config-file":   c.egressSelectorFile(),
		"kubelet-certificate-authority": a.NodeServing.CertFile,
		"kubelet-client-certificate":    c.certs.kubeletClient.CertFile,
		"kubelet-client-key":            c.certs.kubeletClient.KeyFile,
		// Not Hostname first: nodes/proxy fails for a name that this machine cannot resolve.
		"kubelet-preferred-address-types": routes.DefaultAddressTypes,

		"proxy-client-cert-file":             c.certs.frontProxy.CertFile,
		"proxy-client-key-file":              c.certs.frontProxy.KeyFile,
		"requestheader-client-ca-file":       a.RequestHeader.CertFile,
		"requestheader-allowed-names":        frontProxyName,
		"requestheader-username-headers":     "X-Remote-User",
		"requestheader-group-headers":        "X-Remote-Group",
		"requestheader-extra-headers-prefix": "X-Remote-Extra-",
	}
}

// apiServerFlags keeps what Postern needs in each flag that can hold the user's value beside ours.
// Package config has refused the flags that cannot.
func (c *ControlPlane) apiServerFlags(etcd datastore.Access) (cmdline.Flags, error) {
	ours := c.apiServerDefaults(etcd)
	maps.Copy(ours, encryption.APIServerFlags(c.cfg, c.dir))
	flags := cmdline.Merge(ours, c.cfg.KubeAPIServerArg)
	for _, name := range []string{"enable-admission-plugins", "authorization-mode",
		"requestheader-username-headers", "requestheader-group-headers", "requestheader-extra-headers-prefix"} {
		flags.Include(name, strings.Split(ours[name], ",")...)
	}
	// An empty list allows any name.
	if flags.Value("requestheader-allowed-names") != "" {
		flags.Include("requestheader-allowed-names", frontProxyName)
	}
	// Tokens that are already in pods must stay valid, and so must those that are signed from now on.
	for _, file := range []string{c.authorities.ServiceKeyFile, flags.Value("service-account-signing-key-file")} {
		if file != "" && !slices.Contains(flags["service-account-key-file"], file) {
			flags["service-account-key-file"] = append(flags["service-account-key-file"], file)
		}
	}
	host := cmp.Or(flags.Value("external-hostname"), ours["external-hostname"])
	if _, _, err := net.SplitHostPort(host); err != nil {
		flags.Set("external-hostname", net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(c.ports.Public(c.ports.API).Port()))))
	}
	if c.ownsAuthorization() {
		flags.Set("authorization-config", c.authorizationFile())
	}
	// The API server refuses a flag together with the file that says the same.
	if flags.Value("authorization-config") != "" {
		delete(flags, "authorization-mode")
	}
	authentication, err := readAuthentication(flags)
	if err != nil {
		return nil, fmt.Errorf("kube-apiserver-arg authentication-config: %w", err)
	}
	if authentication.Anonymous != nil && !cmdline.Parse(c.cfg.KubeAPIServerArg).Has("anonymous-auth") {
		delete(flags, "anonymous-auth")
	}
	for _, name := range []string{"client-ca-file", "requestheader-client-ca-file", "kubelet-certificate-authority"} {
		if err := flags.IncludeCA(name, ours[name], c.mergedFile(name+".crt")); err != nil {
			return nil, fmt.Errorf("kube-apiserver-arg %w", err)
		}
	}
	return flags, nil
}

// authenticationConfig is what Postern needs to know of an AuthenticationConfiguration.
type authenticationConfig struct {
	Anonymous *struct{} `yaml:"anonymous"`
	JWT       []struct {
		Issuer struct {
			URL                string `yaml:"url"`
			DiscoveryURL       string `yaml:"discoveryURL"`
			EgressSelectorType string `yaml:"egressSelectorType"`
		} `yaml:"issuer"`
	} `yaml:"jwt"`
}

func readAuthentication(flags cmdline.Flags) (authenticationConfig, error) {
	if flags.Value("authentication-config") == "" {
		return authenticationConfig{}, nil
	}
	return cmdline.ReadConfig[authenticationConfig](flags.Value("authentication-config"))
}

// mergedFile is where a user's file goes, together with what Postern adds to it.
func (c *ControlPlane) mergedFile(name string) string { return c.dir.Path("server", "merged", name) }

// componentFlags are those that the controller manager and the scheduler share.
func componentFlags(kubeconfig string) map[string]string {
	return map[string]string{
		"kubeconfig":                kubeconfig,
		"authentication-kubeconfig": kubeconfig,
		"authorization-kubeconfig":  kubeconfig,
		"bind-address":              loopback.String(),
		"profiling":                 "false",
	}
}

func (c *ControlPlane) managerFlags(kubeconfig string) (cmdline.Flags, error) {
	a, flags := c.authorities, componentFlags(kubeconfig)
	flags["use-service-account-credentials"] = "true"
	flags["service-account-private-key-file"] = a.ServiceKeyFile
	flags["root-ca-file"] = a.Server.CertFile
	flags["allocate-node-cidrs"] = "true"
	flags["cluster-cidr"] = nodeinfo.JoinCIDRs(c.cfg.ClusterCIDR)
	flags["service-cluster-ip-range"] = nodeinfo.JoinCIDRs(c.cfg.ServiceCIDR)
	// Its default is under /usr, which it would try to create.
	flags["flex-volume-plugin-dir"] = c.dir.Path("server", "volume-plugins")
	// No signer gets the server CA, or an approved request could pass for a server.
	for signer, ca := range map[string][2]string{
		"kube-apiserver-client": {c.signerFile(a.Client), a.Client.KeyFile},
		"kubelet-client":        {c.signerFile(a.Client), a.Client.KeyFile},
		"kubelet-serving":       {c.signerFile(a.NodeServing), a.NodeServing.KeyFile},
	} {
		flags["cluster-signing-"+signer+"-cert-file"], flags["cluster-signing-"+signer+"-key-file"] = ca[0], ca[1]
	}
	merged := cmdline.Merge(flags, c.cfg.KubeControllerManagerArg)
	if err := merged.IncludeCA("root-ca-file", a.Server.CertFile, c.mergedFile("root-ca-file.crt")); err != nil {
		return nil, fmt.Errorf("kube-controller-manager-arg %w", err)
	}
	return merged, nil
}

func (c *ControlPlane) schedulerFlags(kubeconfig string) (cmdline.Flags, error) {
	flags := cmdline.Merge(componentFlags(kubeconfig), c.cfg.KubeSchedulerArg)
	defaults := map[string]json.RawMessage{"clientConnection.kubeconfig": cmdline.Quote(flags.Value("kubeconfig"))}
	if err := flags.CompleteConfig(defaults, c.mergedFile("kube-scheduler.json")); err != nil {
		return nil, fmt.Errorf("kube-scheduler-arg %w", err)
	}
	return flags, nil
}

func (c *ControlPlane) egressSelectorFile() string {
	return c.dir.Path("server", "egress-selector.yaml")
}

// egressSelector sends all but etcd's traffic to the sockets in every mode, so that policies always apply.
func egressSelector(cluster, controlPlane string) []byte {
	text := []byte("apiVersion: apiserver.k8s.io/v1beta1\nkind: EgressSelectorConfiguration\negressSelections:\n")
	for _, selection := range [][2]string{{"cluster", cluster}, {"controlplane", controlPlane}} {
		text = fmt.Appendf(text, "- name: %s\n  connection:\n    proxyProtocol: HTTPConnect\n    transport:\n      uds:\n        udsName: %q\n", selection[0], selection[1])
	}
	return text
}
