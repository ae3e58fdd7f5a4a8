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

const ownContainerd = "run your own containerd and set container-runtime-endpoint"

var lacking = map[string]lack{
	"v":                                 {short: "v", instead: "set debug"},
	"vmodule":                           {instead: "set debug"},
	"log":                               {short: "l", instead: "redirect standard error"},
	"alsologtostderr":                   {isBool: true},
	"with-node-id":                      {isBool: true, instead: "set a node-name of its own on each node"},
	"lb-server-port":                    {},
	"disable-apiserver-lb":              {isBool: true},
	"flannel-conf":                      {instead: "set flannel-backend: none and run your own CNI"},
	"flannel-cni-conf":                  {instead: "set flannel-backend: none and run your own CNI"},
	"vpn-auth":                          {harm: "pod traffic would travel outside the VPN", instead: "join the VPN first and set node-ip to its address"},
	"vpn-auth-file":                     {harm: "pod traffic would travel outside the VPN", instead: "join the VPN first and set node-ip to its address"},
	"protect-kernel-defaults":           {isBool: true, harm: "the kubelet would change kernel settings", instead: "add protect-kernel-defaults=true to kubelet-arg"},
	"selinux":                           {isBool: true, harm: "containers would run without SELinux labels", instead: ownContainerd},
	"docker":                            {isBool: true, instead: "run cri-dockerd and set container-runtime-endpoint"},
	"image-service-endpoint":            {instead: "add image-service-endpoint to kubelet-arg"},
	"default-runtime":                   {harm: "pods would run outside the chosen sandbox", instead: ownContainerd},
	"snapshotter":                       {instead: ownContainerd},
	"private-registry":                  {harm: "images would come from public registries", instead: ownContainerd},
	"disable-default-registry-endpoint": {isBool: true, harm: "images would come from public registries", instead: ownContainerd},
	"nonroot-devices":                   {isBool: true, instead: ownContainerd},
	"image-credential-provider-bin-dir": {instead: "add image-credential-provider-bin-dir to kubelet-arg"},
	"image-credential-provider-config":  {instead: "add image-credential-provider-config to kubelet-arg"},
	"rootless":                          {isBool: true, harm: "containers would run under the host's root", instead: "set disable-agent or disable-kubelet, which need no root"},
	"prefer-bundled-bin":                {isBool: true},

	"advertise-port":                    {serverOnly: true},
	"tls-san-security":                  {serverOnly: true, isBool: true, instead: "list every name in tls-san, as clients can add none"},
	"service-node-port-range":           {serverOnly: true, instead: "add service-node-port-range to kube-apiserver-arg"},
	"flannel-ipv6-masq":                 {serverOnly: true, isBool: true},
	"servicelb-namespace":               {serverOnly: true},
	"write-kubeconfig-group":            {serverOnly: true, instead: "write it to a set-group-ID directory"},
	"helm-job-image":                    {serverOnly: true},
	"kube-cloud-controller-manager-arg": {serverOnly: true},
	"default-local-storage-path":        {serverOnly: true},
	"disable-network-policy":            {serverOnly: true, isBool: true},
	"disable-helm-controller":           {serverOnly: true, isBool: true},
	"disable-apiserver":                 {serverOnly: true, isBool: true, harm: "this host would serve the API", instead: "run etcd by itself and set datastore-endpoint on the servers"},
	"disable-etcd":                      {serverOnly: true, isBool: true, harm: "this host would hold the cluster's data and vote", instead: "set datastore-endpoint"},
	"embedded-registry":                 {serverOnly: true, isBool: true},
	"supervisor-metrics":                {serverOnly: true, isBool: true, instead: "set metrics-address"},
	"system-default-registry":           {serverOnly: true, instead: "set pause-image"},
	"secrets-encryption":                {serverOnly: true, isBool: true, harm: "Secrets would be stored unencrypted", instead: "add encryption-provider-config to kube-apiserver-arg"},
	"secrets-encryption-provider":       {serverOnly: true, harm: "Secrets would be stored unencrypted", instead: "add encryption-provider-config to kube-apiserver-arg"},
	"etcd-s3-config-secret":             {serverOnly: true, harm: "snapshots would not reach S3", instead: "set the etcd-s3 keys"},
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
