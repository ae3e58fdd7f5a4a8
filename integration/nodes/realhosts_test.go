//go:build linux

package nodes_test

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/integration/lab"
)

const blockingUFW = `#!/bin/sh
cat <<END
Status: active
Default: deny (incoming), allow (outgoing), deny (routed)

To                         Action      From
--                         ------      ----
22/tcp                     ALLOW IN    Anywhere
END
`

func waitStatus(t *testing.T, h *lab.Host, holds func(string) bool) {
	t.Helper()
	lab.Eventually(t, "the status of "+h.Name, func() error {
		if out := h.Postern(t, "status").Output(); !holds(out) {
			return errors.New(out)
		}
		return nil
	})
}

// Both hosts are as Vagrant makes them: the default route leaves by an interface that has the same address on each.
// The server is also behind a proxy, and has flags and files of an operator's for its programs.
func TestHostsAsOperatorsHaveThem(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, edge := nodeHost(t, l, "server"), nodeHost(t, l, "edge")
	for _, h := range []*lab.Host{host, edge} {
		h.Run(t, "sh", "-ec", `ip link add nat0 type veth peer name nat1; ip link set nat0 up; ip link set nat1 up
			ip address add 10.0.2.15/24 dev nat0; ip route replace default via 10.0.2.2`).OK(t)
	}
	host.Run(t, "chmod", "+x", host.WriteFile(t, "/usr/local/sbin/ufw", blockingUFW)).OK(t)
	var proxied sync.Map
	l.Hub.Serve(t, ":3128", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		proxied.Store(r.Host, true)
		w.WriteHeader(http.StatusBadGateway)
	}))
	waitProxied := func(t *testing.T, target string) {
		t.Helper()
		lab.Eventually(t, target+" at the proxy", func() error {
			if _, ok := proxied.Load(target); !ok {
				return errors.New("not yet")
			}
			return nil
		})
	}
	host.Env = append(host.Env, "HTTPS_PROXY=http://"+l.Hub.Address(3128))
	late := filepath.Join(host.DataDir, "agent/images/late.tar")
	host.WriteFile(t, late, "still being copied")

	c := newCluster(t, l, host.StartServer(t, "--flannel-iface=eth0", "--disable=coredns",
		"--kube-apiserver-arg=enable-admission-plugins=LimitPodHardAntiAffinityTopology",
		"--kube-apiserver-arg=authentication-config="+host.WriteFile(t, "authentication.yaml", `apiVersion: apiserver.config.k8s.io/v1
kind: AuthenticationConfiguration
jwt: [{issuer: {url: "https://issuer.example", audiences: [k8s]}, claimMappings: {username: {claim: sub, prefix: "oidc:"}}}]`),
		"--kube-scheduler-arg=config="+host.WriteFile(t, "scheduler.yaml", "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"),
		"--kube-proxy-arg=config="+host.WriteFile(t, "proxy.yaml", "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n")))
	edge.StartAgent(t, c.Server, "--flannel-iface=eth0", "--node-ip=10.0.2.15")

	t.Run("API: anonymous callers stay out", func(t *testing.T) {
		config := c.RESTConfig(t)
		config.CertData, config.KeyData = nil, nil
		_, err := kubernetes.NewForConfigOrDie(config).Discovery().ServerVersion()
		if !apierrors.IsUnauthorized(err) {
			t.Errorf("got %v", err)
		}
	})
	t.Run("API: NodeRestriction stays on", func(t *testing.T) {
		create := c.KubectlArgs(t, "create", "--validate=false", "--filename=-", "--as=system:node:edge", "--as-group=system:nodes")
		host.RunInput(t, "apiVersion: v1\nkind: Node\nmetadata: {name: other}", create...).Fails(t, `is not allowed to modify node "other"`)
	})
	t.Run("API: discovery names the public port", func(t *testing.T) {
		if got := c.Kubectl(t, "get", "--raw", "/.well-known/openid-configuration").OK(t); !strings.Contains(got, `"jwks_uri":"https://`+host.Address(6443)+`/openid/v1/jwks"`) {
			t.Error(got)
		}
	})
	t.Run("API: flannel-iface gives the node its address", func(t *testing.T) {
		node := c.waitNode(t, "server", takesPods)
		if !slices.Contains(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: host.IP.String()}) {
			t.Errorf("it has %v", node.Status.Addresses)
		}
	})
	t.Run("pods are scheduled, and reach each other over flannel-iface", func(t *testing.T) {
		c.Apply(t, podOn("edge", "far")+serviceManifest("far", "ports: [{port: 8080}]")+
			podManifest("near", podSpec("nodeSelector: {kubernetes.io/hostname: server}, securityContext: {runAsUser: 1000},", "")))
		c.waitPod(t, "near")
		service := c.Kubectl(t, "get", "service", "far", "-o=jsonpath={.spec.clusterIP}").OK(t)
		c.waitExec(t, "near", "far", "timeout 5 wget -qO- "+podURL(service))
		c.WaitKubectl(t, "far is up", "logs", "far")
	})
	t.Run("a pod without root may use low ports and ping", func(t *testing.T) {
		c.waitExec(t, "near", "0\n0\t2147483647", "cd /proc/sys/net/ipv4; cat ip_unprivileged_port_start ping_group_range")
	})
	t.Run("the proxy gets what leaves the cluster and nothing else", func(t *testing.T) {
		inside := []string{"10.43.0.99:5000", host.Address(5000), "registry.ns.svc"}
		for i, registry := range append(inside, "registry.example") {
			c.Apply(t, podManifest(fmt.Sprint("pull", i), "{nodeName: server, containers: [{name: main, image: '"+registry+"/app:1'}]}"))
		}
		for i := range inside {
			c.WaitKubectl(t, "failed to resolve", "get", "events", fmt.Sprint("--field-selector=involvedObject.name=pull", i))
		}
		waitProxied(t, "registry.example:443")
		waitProxied(t, "issuer.example:443")
		for target := range proxied.Range {
			if target != "registry.example:443" && target != "issuer.example:443" {
				t.Errorf("the proxy got %s", target)
			}
		}
	})
	t.Run("a failed import is tried again", func(t *testing.T) {
		waitStatus(t, host, func(out string) bool { return strings.Contains(out, "late.tar") })
		if err := os.Remove(late); err != nil {
			t.Fatal(err)
		}
		waitStatus(t, host, func(out string) bool { return strings.Contains(out, "images") && !strings.Contains(out, "late.tar") })
	})
	t.Run("a firewall in the way is named", func(t *testing.T) {
		c.WaitLog(t, "ufw blocks 6443/tcp", "ufw prepend allow 6443/tcp")
		waitStatus(t, host, func(out string) bool {
			return strings.Contains(out, "blocks 6443/tcp") && strings.Contains(out, "blocks 8472/udp")
		})
	})
}

func TestAHostWithOnlyIPv6NeedsNoSettings(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host := nodeHost(t, l, "server")
	host.Run(t, "ip", "-4", "address", "flush", "dev", "eth0").OK(t)
	c := newCluster(t, l, host.StartServer(t, "--disable=coredns"))
	if ip := c.WaitKubectl(t, "", "get", "service", "kubernetes", "-o=jsonpath={.spec.clusterIP}"); ip != "fd00:43::1" {
		t.Fatalf("the kubernetes Service is at %s", ip)
	}
	c.Apply(t, deploymentManifest("web", 1, podSpec("", ""))+serviceManifest("web", "ports: [{port: 8080}]"))
	pod := c.waitPod(t, "web")
	waitGet(t, host, podURL(c.Kubectl(t, "get", "service", "web", "-o=jsonpath={.spec.clusterIP}").OK(t)), pod.Name)
	c.WaitKubectl(t, "is up", "logs", pod.Name)
}

func TestSmallKeysOfK3sTakeEffect(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host := nodeHost(t, l, "server")
	script := func(path, body string) {
		host.Run(t, "chmod", "+x", host.WriteFile(t, path, "#!/bin/sh\n"+body)).OK(t)
	}
	script("/usr/local/bin/crun", "touch "+host.Dir+`/crun-ran; exec runc "$@"`)
	script("providers/provider", "cat >"+host.Dir+"/provider-asked")
	// As a NAT in front of the server would.
	go lab.Relay(host.Listen(t, ":7443"), func() (net.Conn, error) { return host.DialContext(t.Context(), "tcp", "127.0.0.1:6443") })
	c := newCluster(t, l, host.StartServer(t, "--disable=coredns", "--with-node-id", "--protect-kernel-defaults", "--snapshotter=native",
		"--default-runtime=crun", "--selinux", "--nonroot-devices", "--advertise-port=7443", "--service-node-port-range=8000-8100",
		"--write-kubeconfig-group=4321", "--image-credential-provider-bin-dir="+host.Dir+"/providers",
		"--image-credential-provider-config="+host.WriteFile(t, "providers.yaml", `apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers: [{name: provider, matchImages: [registry.example], defaultCacheDuration: 1m, apiVersion: credentialprovider.kubelet.k8s.io/v1}]`)))

	c.Apply(t, deploymentManifest("web", 1, podSpec("", ""))+serviceManifest("web", "type: NodePort, ports: [{port: 8080, nodePort: 8050}]")+
		deploymentManifest("private", 1, "{containers: [{name: main, image: registry.example/app:1}]}"))
	pod := c.waitPod(t, "web")
	if !regexp.MustCompile(`^server-[0-9a-f]{8}$`).MatchString(pod.Spec.NodeName) {
		t.Errorf("the node is %s", pod.Spec.NodeName)
	}
	waitGet(t, l.Hub, "http://"+host.Address(8050), pod.Name)
	c.WaitKubectl(t, "7443", "get", "endpointslice", "kubernetes", "-o=jsonpath={.ports[0].port}")
	c.WaitKubectl(t, `"protectKernelDefaults":true`, "get", "--raw", "/api/v1/nodes/"+pod.Spec.NodeName+"/proxy/configz")
	lab.Eventually(t, "the runtime, the snapshotter, the provider and the group", func() error {
		return host.Run(t, "sh", "-exc", `test -e crun-ran; grep -q registry.example/app provider-asked; test "$(stat -c %g "$0"/kubeconfig.yaml)" = 4321
			ctr -a /run/postern/node/containerd.sock -n k8s.io snapshots --snapshotter native ls | grep -q Active
			containerd --config "$0"/agent/etc/containerd.toml config dump >dump
			grep -q 'enable_selinux = true' dump; grep -q 'device_ownership_from_security_context = true' dump`, host.DataDir).Err()
	})
}
