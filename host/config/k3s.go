package config

import "fmt"

// lack describes a k3s key for something that Postern does not have.
type lack struct {
	// harm, if set, is what ignoring the key would do. It makes the key an error.
	harm       string
	instead    string
	short      string
	isBool     bool
	serverOnly bool
}

var lacking = map[string]lack{
	"v":                      {short: "v", instead: "set debug"},
	"vmodule":                {instead: "set debug"},
	"log":                    {short: "l", instead: "redirect standard error"},
	"alsologtostderr":        {isBool: true},
	"lb-server-port":         {},
	"disable-apiserver-lb":   {isBool: true},
	"flannel-conf":           {instead: "set flannel-backend: none and run your own CNI"},
	"flannel-cni-conf":       {instead: "set flannel-backend: none and run your own CNI"},
	"vpn-auth":               {harm: "pod traffic would travel outside the VPN", instead: "join the VPN first and set node-ip to its address"},
	"vpn-auth-file":          {harm: "pod traffic would travel outside the VPN", instead: "join the VPN first and set node-ip to its address"},
	"docker":                 {isBool: true, instead: "run cri-dockerd and set container-runtime-endpoint"},
	"image-service-endpoint": {instead: "add image-service-endpoint to kubelet-arg"},
	"rootless":               {isBool: true, harm: "containers would run under the host's root", instead: "set disable-agent or disable-kubelet, which need no root"},
	"airgap-extra-registry":  {instead: "tag the images with that registry before you save them"},
	"prefer-bundled-bin":     {isBool: true},

	"tls-san-security":                  {serverOnly: true, isBool: true, instead: "list every name in tls-san, as clients can add none"},
	"flannel-ipv6-masq":                 {serverOnly: true, isBool: true},
	"servicelb-namespace":               {serverOnly: true},
	"apiserver-port":                    {serverOnly: true, instead: "add secure-port to kube-apiserver-arg"},
	"apiserver-bind-address":            {serverOnly: true, instead: "set bind-address"},
	"kine-tls":                          {serverOnly: true, isBool: true},
	"etcd-snapshot-reconcile-interval":  {serverOnly: true},
	"helm-controller-arg":               {serverOnly: true},
	"kube-cloud-controller-arg":         {serverOnly: true},
	"write-kubeconfig-name":             {serverOnly: true, instead: "run kubectl config rename-context on a copy"},
	"helm-job-image":                    {serverOnly: true},
	"kube-cloud-controller-manager-arg": {serverOnly: true},
	"default-local-storage-path":        {serverOnly: true},
	"disable-network-policy":            {serverOnly: true, isBool: true},
	"disable-helm-controller":           {serverOnly: true, isBool: true},
	"disable-apiserver":                 {serverOnly: true, isBool: true, harm: "this host would serve the API", instead: "run etcd by itself and set datastore-endpoint on the servers"},
	"disable-etcd":                      {serverOnly: true, isBool: true, harm: "this host would hold the cluster's data and vote", instead: "set datastore-endpoint"},
}

func (c *Config) noteLacking(name string, given setting) error {
	lack := lacking[name]
	inForce := len(given.Values) > 0 && (c.Role != RoleAgent || !lack.serverOnly)
	if inForce && lack.isBool {
		on, err := parseBool(given.Values[len(given.Values)-1].Text)
		inForce = on || err != nil
	}
	if inForce && lack.harm != "" {
		return fmt.Errorf("%s: Postern lacks this k3s feature, and without it %s; remove the key, and %s", given.At.about(name), lack.harm, lack.instead)
	}
	advice := ""
	if inForce && lack.instead != "" {
		advice = "; instead, " + lack.instead
	}
	c.warnf("%s is ignored: Postern lacks this k3s feature%s", given.At.about(name), advice)
	return nil
}
