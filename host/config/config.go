// Package config turns files, environment variables and flags into one
// validated Config.
package config

import (
	"io/fs"
	"net/netip"
	"time"
)

// Config is the effective configuration of one process. It is read-only once
// Load has returned it.
//
// The struct tags are the only declaration of a key: flags, variables,
// defaults, redaction and the reference manual all derive from them.
type Config struct {
	Role Role

	Common
	Node
	ControlPlane
	Egress
	Attachment
	Datastore
	Snapshots

	// Warnings names each key that was given but has no effect.
	Warnings []string

	given  map[string]setting // what the user set, after merging
	env    map[string]string  // the POSTERN_* variables that set a key
	files  []string
	source source
	first  firstStart
}

// Common holds the keys of both roles.
type Common struct {
	DataDir         string       `key:"data-dir" short:"d" kind:"path" shown:"/var/lib/postern, or the user's data directory without root" help:"Directory that holds all state"`
	Debug           bool         `key:"debug" help:"Log at debug level, which shows each route and dial"`
	LogFormat       string       `key:"log-format" default:"text" oneof:"text,json" help:"Format of the log"`
	Token           string       `key:"token" short:"t" secret:"true" help:"Shared secret that joins this host to the cluster; a first server makes one if it is unset"`
	TokenFile       string       `key:"token-file" kind:"path" help:"File that holds the token"`
	Server          string       `key:"server" short:"s" kind:"server" help:"URL of a server to join, such as https://192.0.2.10:6443"`
	NodeName        string       `key:"node-name" kind:"dns" shown:"the host name" help:"Name of this node"`
	WithNodeID      bool         `key:"with-node-id" help:"Add a random suffix to node-name at the first start, for machines that share a host name"`
	NodeIP          []netip.Addr `key:"node-ip" short:"i" shown:"the address of the default route" help:"Internal addresses of this node, at most one of each family"`
	FlannelIface    string       `key:"flannel-iface" kind:"word" shown:"that of node-ip" help:"Interface that carries pod traffic between nodes; without node-ip, its addresses are the node's"`
	NodeExternalIP  []netip.Addr `key:"node-external-ip" help:"External addresses of this node"`
	NodeInternalDNS []string     `key:"node-internal-dns" kind:"dns" split:"true" help:"Internal DNS names of this node"`
	NodeExternalDNS []string     `key:"node-external-dns" kind:"dns" split:"true" help:"External DNS names of this node"`
	NodeLabel       []string     `key:"node-label" kind:"label" split:"true" help:"Labels that the node registers with, as key=value"`
	NodeTaint       []string     `key:"node-taint" kind:"taint" split:"true" help:"Taints that the node registers with, as key=value:Effect"`
	KubeBinDir      string       `key:"kube-bin-dir" kind:"path" help:"Directory searched first for the Kubernetes programs"`
	MetricsAddress  string       `key:"metrics-address" kind:"listen" help:"HOST:PORT that serves /metrics, /healthz and /readyz over plain HTTP; off if unset"`
	EnablePprof     bool         `key:"enable-pprof" help:"Also serve /debug/pprof/ on metrics-address"`

	TunnelResumeTimeout time.Duration `key:"tunnel-resume-timeout" kind:"duration-or-0" default:"2m" help:"How long open streams wait for a lost tunnel to return; 0 cuts them at once. An agent follows its servers, unless this is set and shorter"`
}

// Node holds the keys of an agent, and of a server that is a node too.
type Node struct {
	DisableKubelet           bool        `key:"disable-kubelet" help:"Run only the tunnel; something else runs the kubelet and registers the Node"`
	EgressAllow              []AllowRule `key:"egress-allow" help:"Further destinations that this node dials for the control plane, as CIDR or CIDR:PORTS, such as 192.168.50.0/24:443,8000-8100"`
	ContainerRuntimeEndpoint string      `key:"container-runtime-endpoint" help:"CRI socket to use in the place of a supervised containerd"`
	PauseImage               string      `key:"pause-image" default:"registry.k8s.io/pause:3.10" kind:"word" help:"Image of each pod's sandbox"`
	CNIBinDir                string      `key:"cni-bin-dir" kind:"path" shown:"where distributions put them" help:"Directory of the CNI plugins"`
	ResolvConf               string      `key:"resolv-conf" kind:"path" shown:"the host's" help:"Resolver file that the kubelet gives to pods"`
	KubeletArg               []string    `key:"kubelet-arg" kind:"arg" help:"Extra kubelet flags, as name=value"`
	KubeProxyArg             []string    `key:"kube-proxy-arg" kind:"arg" help:"Extra kube-proxy flags, as name=value"`
	DisableKubeProxy         bool        `key:"disable-kube-proxy" help:"Do not run kube-proxy"`
	NodeAutonomy             bool        `key:"node-autonomy" help:"Keep this agent's pods while it is cut off, and start them again after a reboot without a link"`

	PrivateRegistry                string `key:"private-registry" kind:"path" default:"/etc/postern/registries.yaml" help:"File of registry mirrors and logins, in k3s's format; it may be absent"`
	DisableDefaultRegistryEndpoint bool   `key:"disable-default-registry-endpoint" help:"Never fall back to a registry itself if private-registry lists mirrors for it"`

	ProtectKernelDefaults         bool   `key:"protect-kernel-defaults" help:"Refuse to start if the kernel settings are not those that the kubelet needs, and let it change none"`
	Snapshotter                   string `key:"snapshotter" kind:"word" shown:"overlayfs where it works, else native" help:"How containerd stores images: overlayfs or native"`
	DefaultRuntime                string `key:"default-runtime" kind:"dns" default:"runc" help:"Runtime of pods that name no RuntimeClass: runc, crun, nvidia, or the NAME of a containerd-shim-NAME-v1 or -v2 on PATH"`
	SELinux                       bool   `key:"selinux" help:"Have containerd give containers SELinux labels"`
	NonrootDevices                bool   `key:"nonroot-devices" help:"Give a container's devices to the user and group in its security context"`
	ImageCredentialProviderBinDir string `key:"image-credential-provider-bin-dir" kind:"path" shown:"<data-dir>/credentialprovider/bin" help:"Directory of the kubelet's image credential providers"`
	ImageCredentialProviderConfig string `key:"image-credential-provider-config" kind:"path" shown:"<data-dir>/credentialprovider/config.yaml" help:"Their configuration; they are used if both paths exist"`
}

// ControlPlane holds the keys of a server. A zero address means unset.
type ControlPlane struct {
	BindAddress               netip.Addr     `key:"bind-address" role:"both" shown:"every address" help:"Address that the API, supervisor and kubelet ports listen on"`
	HTTPSListenPort           int            `key:"https-listen-port" default:"6443" kind:"port" help:"Port of the Kubernetes API"`
	SupervisorPort            int            `key:"supervisor-port" kind:"port" shown:"https-listen-port; 9345 when attached" help:"Port where nodes join and tunnel; a port of its own lets the API server see clients' real addresses"`
	AdvertiseAddress          netip.Addr     `key:"advertise-address" shown:"the node's address" help:"Address at which nodes and pods reach this server"`
	AdvertisePort             int            `key:"advertise-port" kind:"port" shown:"https-listen-port" help:"Port at which nodes and pods reach the API, if a NAT or a balancer changes it"`
	TLSSAN                    []string       `key:"tls-san" kind:"san" split:"true" help:"Further names and addresses in the server's certificates"`
	AgentToken                string         `key:"agent-token" secret:"true" shown:"made at first start" help:"Secret that joins agents but not servers"`
	AgentTokenFile            string         `key:"agent-token-file" kind:"path" help:"File that holds the agent token"`
	ClusterCIDR               []netip.Prefix `key:"cluster-cidr" default:"10.42.0.0/16" help:"Networks of pods, at most one of each family; fd00:42::/56 by default where the first node address or service-cidr is IPv6"`
	ServiceCIDR               []netip.Prefix `key:"service-cidr" default:"10.43.0.0/16" help:"Networks of Services, at most one of each family; fd00:43::/112 by default where the pods' is IPv6"`
	ServiceNodePortRange      string         `key:"service-node-port-range" kind:"ports" default:"30000-32767" help:"Ports that NodePort Services may take"`
	ClusterDNS                []netip.Addr   `key:"cluster-dns" shown:"the tenth address of each service-cidr" help:"Addresses of the cluster's DNS Service"`
	ClusterDomain             string         `key:"cluster-domain" default:"cluster.local" kind:"dns" help:"DNS domain of the cluster"`
	FlannelBackend            string         `key:"flannel-backend" default:"vxlan" oneof:"vxlan,host-gw,wireguard-native,none" help:"How pod traffic travels between nodes; wireguard-native crosses NATs, and none leaves it to your CNI"`
	FlannelExternalIP         bool           `key:"flannel-external-ip" help:"Have vxlan and host-gw send pod traffic to a node's node-external-ip, where one is set"`
	Disable                   []string       `key:"disable" split:"true" kind:"word" help:"What to leave out, and to delete if it is there: coredns, metrics-server, or a file or folder of server/manifests"`
	SystemDefaultRegistry     string         `key:"system-default-registry" kind:"registry" help:"Registry, as HOST or HOST:PORT, from which every node takes the pause and CoreDNS images"`
	EmbeddedRegistry          bool           `key:"embedded-registry" help:"Let nodes fetch from one another the images of the registries that private-registry lists under mirrors"`
	SupervisorMetrics         bool           `key:"supervisor-metrics" help:"Also serve Postern's metrics on the port where nodes join, to clients that may get the API server's /metrics"`
	SecretsEncryption         bool           `key:"secrets-encryption" help:"Encrypt Secrets in etcd, and so in snapshots"`
	SecretsEncryptionProvider string         `key:"secrets-encryption-provider" default:"aescbc" oneof:"aescbc,secretbox" help:"Cipher of each new key for Secrets"`
	DisableAgent              bool           `key:"disable-agent" help:"Do not make this server a node; it then needs no root"`
	WriteKubeconfig           string         `key:"write-kubeconfig" short:"o" kind:"path" help:"Where to write the admin kubeconfig"`
	WriteKubeconfigMode       fs.FileMode    `key:"write-kubeconfig-mode" default:"0600" help:"Octal file mode of the admin kubeconfig"`
	WriteKubeconfigGroup      string         `key:"write-kubeconfig-group" help:"Group that owns the admin kubeconfig, by name or number; write-kubeconfig-mode says what it may do"`
	KubeAPIServerArg          []string       `key:"kube-apiserver-arg" kind:"arg" help:"Extra kube-apiserver flags, as name=value"`
	KubeControllerManagerArg  []string       `key:"kube-controller-manager-arg" kind:"arg" help:"Extra kube-controller-manager flags, as name=value"`
	KubeControllerArg         []string       `key:"kube-controller-arg" kind:"arg" help:"Another name for kube-controller-manager-arg"`
	KubeSchedulerArg          []string       `key:"kube-scheduler-arg" kind:"arg" help:"Extra kube-scheduler flags, as name=value"`
	DisableScheduler          bool           `key:"disable-scheduler" help:"Do not run kube-scheduler"`
	DisableControllerManager  bool           `key:"disable-controller-manager" help:"Do not run kube-controller-manager"`
	DisableCloudController    bool           `key:"disable-cloud-controller" help:"Leave to your cloud controller the addresses of each node whose kubelet-arg has cloud-provider=external"`
	CertificateLifetime       time.Duration  `key:"certificate-lifetime" default:"8760h" help:"How long the certificates that this server issues are valid"`
}

// Egress holds the keys that decide how the API server's connections are routed.
type Egress struct {
	EgressSelectorMode       Mode              `key:"egress-selector-mode" oneof:"disabled,agent,pod,cluster" shown:"agent; cluster when attached" help:"Which built-in policy routes connections; SIGHUP rereads it"`
	EgressSocket             string            `key:"egress-socket" kind:"path" shown:"<data-dir>/server/egress.sock" help:"Unix socket where the API server sends HTTP CONNECT"`
	EgressControlPlaneSocket string            `key:"egress-controlplane-socket" kind:"path" shown:"egress-socket, with -cp before .sock" help:"The same for the API server's controlplane selection, which no node can attract"`
	PluginsDir               string            `key:"plugins-dir" kind:"path" default:"/etc/postern/plugins" help:"Directory of custom *.wasm policies; it may be absent"`
	Policies                 map[string]Policy `key:"policies" help:"Options of each custom policy, by module name; files only, and SIGHUP rereads it"`
	PolicyKeys               []string          `key:"policy-keys" kind:"path" help:"Files of cosign public keys; if set, only policies signed with one of them load; SIGHUP rereads it"`
	AccessLog                string            `key:"access-log" kind:"output" help:"File that gets one JSON line for each connection, or - for standard output"`
}

// Attachment holds the keys for a cluster that Postern does not run.
type Attachment struct {
	Kubeconfig       string `key:"kubeconfig" role:"both" kind:"kubeconfig" help:"Attach to the existing cluster in this kubeconfig; in-cluster uses the pod's own credentials"`
	EgressGRPCSocket string `key:"egress-grpc-socket" kind:"path" help:"Unix socket that speaks Konnectivity's gRPC protocol"`
	EgressListen     string `key:"egress-listen" kind:"listen" help:"HOST:PORT that takes HTTP CONNECT over mutual TLS"`

	EgressCertFile      string   `key:"egress-cert-file" kind:"path" shown:"one that the server issues" help:"Serving certificate of egress-listen; reread when it changes"`
	EgressKeyFile       string   `key:"egress-key-file" kind:"path" help:"Key of egress-cert-file"`
	EgressClientCAFile  string   `key:"egress-client-ca-file" kind:"path" shown:"the server's own egress CA" help:"CA whose clients may use egress-listen; reread when it changes"`
	EgressClientName    []string `key:"egress-client-name" shown:"any" help:"Common names of the clients that may use egress-listen; set it if that CA signs others too"`
	EgressRelay         bool     `key:"egress-relay" help:"Reach a node that has no agent, and its pods, through any agent whose egress-allow covers the address"`
	EgressRelaySelector string   `key:"egress-relay-selector" kind:"selector" shown:"every node" help:"Label selector of the nodes that may relay"`

	TLSCertFile         string `key:"tls-cert-file" kind:"path" shown:"one that the server issues" help:"Serving certificate of supervisor-port; reread when it changes"`
	TLSKeyFile          string `key:"tls-key-file" kind:"path" help:"Key of tls-cert-file"`
	AgentCAFile         string `key:"agent-ca-file" kind:"path" help:"CA whose certificates for system:node:NAME admit that node's agent; reread when it changes"`
	AgentServiceAccount string `key:"agent-service-account" kind:"account" default:"postern-system/postern-agent" help:"NAMESPACE/NAME of the service account whose tokens admit agents"`
	AgentAudience       string `key:"agent-audience" kind:"word" default:"postern" help:"Audience that those tokens must have"`
	LeaseNamespace      string `key:"lease-namespace" kind:"dns" default:"postern-system" help:"Namespace of the Leases by which servers find each other"`

	ServerCAFile            string `key:"server-ca-file" role:"both" kind:"path" shown:"what the token vouches for, else the kubeconfig's CA" help:"CA by which an agent verifies servers"`
	ServiceAccountTokenFile string `key:"service-account-token-file" role:"both" kind:"path" help:"Projected service-account token by which an agent proves its node"`
	ClientCertFile          string `key:"client-cert-file" role:"both" kind:"path" help:"Certificate by which an agent proves its node"`
	ClientKeyFile           string `key:"client-key-file" role:"both" kind:"path" help:"Key of client-cert-file"`
}

// Datastore holds the keys of etcd.
type Datastore struct {
	ClusterInit             bool     `key:"cluster-init" help:"Start a new etcd cluster, as a server without the server key does anyway"`
	ClusterReset            bool     `key:"cluster-reset" help:"Forget all other etcd members, keep the data, and exit"`
	ClusterResetRestorePath string   `key:"cluster-reset-restore-path" help:"Snapshot to restore during cluster-reset: a file, or with etcd-s3 a snapshot's name"`
	DatastoreEndpoint       []string `key:"datastore-endpoint" kind:"etcd" split:"true" secret:"true" help:"URLs of an external etcd, in the place of the embedded one"`
	DatastoreCAFile         string   `key:"datastore-cafile" kind:"path" help:"CA certificate of the external etcd"`
	DatastoreCertFile       string   `key:"datastore-certfile" kind:"path" help:"Client certificate for the external etcd"`
	DatastoreKeyFile        string   `key:"datastore-keyfile" kind:"path" help:"Client key for the external etcd"`
	EtcdArg                 []string `key:"etcd-arg" kind:"arg" help:"Extra settings of the embedded etcd, as name=value"`
	EtcdExposeMetrics       bool     `key:"etcd-expose-metrics" help:"Serve etcd's metrics on the node's address as well as on loopback"`
}

// Snapshots holds the keys of etcd snapshots.
type Snapshots struct {
	EtcdDisableSnapshots     bool          `key:"etcd-disable-snapshots" help:"Take no scheduled snapshots"`
	EtcdSnapshotScheduleCron string        `key:"etcd-snapshot-schedule-cron" kind:"cron" default:"0 */12 * * *" help:"When to take snapshots, as a five-field cron expression or @every DURATION"`
	EtcdSnapshotName         string        `key:"etcd-snapshot-name" kind:"filename" default:"etcd-snapshot" help:"Start of each snapshot's name"`
	EtcdSnapshotDir          string        `key:"etcd-snapshot-dir" kind:"path" shown:"<data-dir>/server/db/snapshots" help:"Directory of the snapshots"`
	EtcdSnapshotRetention    int           `key:"etcd-snapshot-retention" default:"5" help:"Scheduled snapshots that each server keeps on disk; 0 keeps all"`
	EtcdSnapshotCompress     bool          `key:"etcd-snapshot-compress" help:"Store snapshots as zip files"`
	EtcdS3                   bool          `key:"etcd-s3" help:"Copy snapshots to S3"`
	EtcdS3ConfigSecret       string        `key:"etcd-s3-config-secret" kind:"dns" help:"Secret in kube-system that holds the other etcd-s3 keys; it is read at each use"`
	EtcdS3Endpoint           string        `key:"etcd-s3-endpoint" kind:"word" default:"s3.amazonaws.com" help:"HOST or HOST:PORT of the S3 service"`
	EtcdS3Region             string        `key:"etcd-s3-region" kind:"word" help:"Region of the bucket; if unset, the service is asked"`
	EtcdS3Timeout            time.Duration `key:"etcd-s3-timeout" default:"5m" help:"Time allowed for each S3 operation"`
	EtcdS3Retention          int           `key:"etcd-s3-retention" default:"5" help:"Scheduled snapshots that each server keeps in S3; 0 keeps all"`
	EtcdS3Bucket             string        `key:"etcd-s3-bucket" kind:"word" help:"Name of the bucket"`
	EtcdS3Folder             string        `key:"etcd-s3-folder" help:"Folder in the bucket"`
	EtcdS3EndpointCA         string        `key:"etcd-s3-endpoint-ca" help:"CA certificates that signed the S3 service's: files of PEM or the base64 of PEM, separated by spaces"`
	EtcdS3Proxy              string        `key:"etcd-s3-proxy" kind:"proxy" secret:"true" help:"URL of a proxy for S3, or none to ignore HTTPS_PROXY"`
	EtcdS3BucketLookupType   string        `key:"etcd-s3-bucket-lookup-type" default:"auto" oneof:"auto,dns,path" help:"How the bucket is named in URLs"`
	EtcdS3AccessKey          string        `key:"etcd-s3-access-key" secret:"true" shown:"$AWS_ACCESS_KEY_ID" help:"S3 access key"`
	EtcdS3SecretKey          string        `key:"etcd-s3-secret-key" secret:"true" shown:"$AWS_SECRET_ACCESS_KEY" help:"S3 secret key"`
	EtcdS3SessionToken       string        `key:"etcd-s3-session-token" secret:"true" shown:"$AWS_SESSION_TOKEN" help:"S3 session token"`
	EtcdS3SkipSSLVerify      bool          `key:"etcd-s3-skip-ssl-verify" help:"Do not verify the S3 service's certificate"`
	EtcdS3Insecure           bool          `key:"etcd-s3-insecure" help:"Talk to S3 over plain HTTP"`
}

// Attached reports whether Postern serves a cluster that it does not run.
func (c *Config) Attached() bool { return c.Kubeconfig != "" }

// AgentResumeTimeout is tunnel-resume-timeout, or nil if the servers' applies.
func (c *Config) AgentResumeTimeout() *time.Duration {
	if !c.IsSet("tunnel-resume-timeout") {
		return nil
	}
	return &c.TunnelResumeTimeout
}

// IsSet reports whether a file, a variable or a flag gave the key.
func (c *Config) IsSet(key string) bool {
	_, ok := c.given[key]
	return ok
}

// FromFlag reports whether the key's value came from the command line.
func (c *Config) FromFlag(key string) bool { return c.given[key].At.Layer == layerFlag }

// Files lists the files that were read, lowest precedence first.
func (c *Config) Files() []string { return c.files }
