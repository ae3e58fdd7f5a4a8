package controlplane

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/process"
)

func (c *ControlPlane) apiServerArgs() []string {
	cfg, a, etcd := c.cfg, c.authorities, c.store.Access()
	bind := "::"
	if direct := c.ports.Direct(); c.ports.Inner.IsValid() || c.ports.Bind.IsValid() {
		bind = direct.Addr().String()
	}
	flags := map[string]string{
		"bind-address":      bind,
		"secure-port":       strconv.Itoa(int(c.ports.Direct().Port())),
		"advertise-address": c.ports.Advertised.String(),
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
		"service-account-issuer":           "https://kubernetes.default.svc." + cfg.ClusterDomain,
		"service-account-key-file":         a.ServiceKeyFile,
		"service-account-signing-key-file": a.ServiceKeyFile,

		"egress-selector-config-file":   c.egressSelectorFile(),
		"kubelet-certificate-authority": a.NodeServing.CertFile,
		"kubelet-client-certificate":    c.certs.kubeletClient.CertFile,
		"kubelet-client-key":            c.certs.kubeletClient.KeyFile,
		// nodes/proxy fails for a name that this machine cannot resolve.
		"kubelet-preferred-address-types": "InternalIP,ExternalIP,Hostname",

		"proxy-client-cert-file":             c.certs.frontProxy.CertFile,
		"proxy-client-key-file":              c.certs.frontProxy.KeyFile,
		"requestheader-client-ca-file":       a.RequestHeader.CertFile,
		"requestheader-allowed-names":        frontProxyName,
		"requestheader-username-headers":     "X-Remote-User",
		"requestheader-group-headers":        "X-Remote-Group",
		"requestheader-extra-headers-prefix": "X-Remote-Extra-",
	}
	// The API server refuses the two together.
	if process.Value(process.Args(nil, cfg.KubeAPIServerArg), "authorization-config") != "" {
		delete(flags, "authorization-mode")
	}
	if process.Value(process.Args(nil, cfg.KubeAPIServerArg), "authentication-config") != "" {
		delete(flags, "anonymous-auth")
	}
	return process.Args(flags, cfg.KubeAPIServerArg)
}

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

func (c *ControlPlane) managerArgs(kubeconfig string) []string {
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
		"kube-apiserver-client": {a.Client.CertFile, a.Client.KeyFile},
		"kubelet-client":        {a.Client.CertFile, a.Client.KeyFile},
		"kubelet-serving":       {a.NodeServing.CertFile, a.NodeServing.KeyFile},
	} {
		flags["cluster-signing-"+signer+"-cert-file"], flags["cluster-signing-"+signer+"-key-file"] = ca[0], ca[1]
	}
	return process.Args(flags, c.cfg.KubeControllerManagerArg)
}

func (c *ControlPlane) schedulerArgs(kubeconfig string) []string {
	return process.Args(componentFlags(kubeconfig), c.cfg.KubeSchedulerArg)
}

func (c *ControlPlane) egressSelectorFile() string {
	return c.dir.Path("server", "egress-selector.yaml")
}

// egressSelector sends all but etcd's traffic to the socket in every mode, so that policies always apply.
func egressSelector(socket string) []byte {
	text := []byte("apiVersion: apiserver.k8s.io/v1beta1\nkind: EgressSelectorConfiguration\negressSelections:\n")
	for _, name := range []string{"cluster", "controlplane"} {
		text = fmt.Appendf(text, "- name: %s\n  connection:\n    proxyProtocol: HTTPConnect\n    transport:\n      uds:\n        udsName: %q\n", name, socket)
	}
	return text
}
