//go:build linux

package nodes_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base32"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/integration/lab"
)

// hasAddresses checks a Node's whole list, each given as Type=address.
func hasAddresses(want ...string) func(*corev1.Node) error {
	return func(node *corev1.Node) error {
		var got []string
		for _, a := range node.Status.Addresses {
			got = append(got, string(a.Type)+"="+a.Address)
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("its addresses are %v, want %v", got, want)
		}
		return nil
	}
}

// hasAnnotations takes an empty value to mean that the key must be absent.
func hasAnnotations(want map[string]string) func(*corev1.Node) error {
	return func(node *corev1.Node) error {
		for key, value := range want {
			if got, present := node.Annotations[key]; got != value || present != (value != "") {
				return fmt.Errorf("its annotation %s is %q, want %q", key, got, value)
			}
		}
		return nil
	}
}

// kubeletClient looks at a kubelet as a stranger on its own host would.
func kubeletClient(h *lab.Host) *http.Client {
	return &http.Client{Transport: &http.Transport{
		DialContext: h.DialContext, DisableKeepAlives: true,
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, // the test reads the certificate itself
	}}
}

// waitKubeletCertificate waits until the kubelet serves a certificate for every one of names and none of without.
func waitKubeletCertificate(t *testing.T, h *lab.Host, names, without []string) {
	t.Helper()
	lab.Eventually(t, "the kubelet's certificate", func() error {
		response, err := kubeletClient(h).Get("https://" + h.Address(10250) + "/pods")
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		if response.StatusCode != http.StatusUnauthorized {
			body, _ := io.ReadAll(response.Body)
			t.Fatalf("the kubelet answers a stranger with %s: %s", response.Status, body)
		}
		return covers(response.TLS.PeerCertificates[0], names, without)
	})
}

func covers(cert *x509.Certificate, names, without []string) (err error) {
	for _, name := range names {
		err = errors.Join(err, cert.VerifyHostname(name))
	}
	for _, name := range without {
		if cert.VerifyHostname(name) == nil {
			err = errors.Join(err, fmt.Errorf("it still names %s", name))
		}
	}
	return err
}

// waitKubeletWrite returns once the kubelet has written its Node's status since that state.
func (c *cluster) waitKubeletWrite(t *testing.T, since *corev1.Node) *corev1.Node {
	t.Helper()
	return c.waitNode(t, since.Name, func(node *corev1.Node) error {
		if len(node.Status.Conditions) == 0 || !lastHeartbeat(node).After(lastHeartbeat(since)) {
			return errors.New("its kubelet has not reported again")
		}
		return nil
	})
}

func lastHeartbeat(node *corev1.Node) (last time.Time) {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			last = condition.LastHeartbeatTime.Time
		}
	}
	return last
}

// k3sConfig is an operator's file as it was written for k3s.
const k3sConfig = `node-external-ip: 203.0.113.14
node-external-dns:
- edge.example.com
- arc.example.net
token: example-token
write-kubeconfig-mode: 644
debug: true
cluster-init: true
embedded-registry: true
`

func TestNodesDescribeThemselves(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, edge := nodeHost(t, l, "server"), nodeHost(t, l, "edge")
	// A drop-in beside ours, so that it also shows that the certificates survive a user's file.
	reporting := "--kubelet-arg=config=" + host.WriteFile(t, "kubelet.yaml",
		"apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nnodeStatusUpdateFrequency: 2s\nnodeStatusReportFrequency: 2s\n")
	c := newCluster(t, l, host.StartServer(t, "--config="+host.WriteFile(t, "config.yaml", k3sConfig),
		"--node-ip="+host.IP.String(), "--disable=coredns", "--egress-selector-mode=pod", reporting))
	edge.CutOff(t, host)
	edge.Env = append(edge.Env, "POSTERN_TOKEN="+c.AgentToken(t), "POSTERN_NODE_INTERNAL_DNS=Edge.Internal.Example.")
	agent := edge.StartAgent(t, c.Server, "--node-ip="+edge.IP.String(), "--node-label=site=east", "--node-label=rack=7",
		"--node-taint=slow=disk:PreferNoSchedule", reporting, "--node-external-dns=far.example.org", "--node-external-ip=203.0.113.15")
	c.waitNode(t, "edge", takesPods)
	c.Apply(t, podOn("edge", "web"))

	serverAddresses := hasAddresses("InternalIP="+host.IP.String(), "ExternalIP=203.0.113.14",
		"ExternalDNS=edge.example.com", "ExternalDNS=arc.example.net", "Hostname=server")
	edgeAddresses := hasAddresses("InternalIP="+edge.IP.String(), "ExternalIP=203.0.113.15",
		"InternalDNS=edge.internal.example", "ExternalDNS=far.example.org", "Hostname=edge")

	t.Run("addresses outlast status updates and are in the certificate", func(t *testing.T) {
		for name, check := range map[string]func(*corev1.Node) error{"server": serverAddresses, "edge": edgeAddresses} {
			if err := check(c.waitKubeletWrite(t, c.waitNode(t, name, check))); err != nil {
				t.Errorf("%s after a status update: %v", name, err)
			}
		}
		waitKubeletCertificate(t, host, []string{"server", host.IP.String(), "203.0.113.14", "edge.example.com", "arc.example.net"}, nil)
	})
	t.Run("annotations and roles", func(t *testing.T) {
		c.waitNode(t, "server", takesPods)
		server := c.waitNode(t, "server", hasAnnotations(map[string]string{
			"k3s.io/hostname": "server", "k3s.io/internal-ip": host.IP.String(), "k3s.io/external-ip": "203.0.113.14",
			"k3s.io/internal-dns": "", "k3s.io/external-dns": "edge.example.com,arc.example.net",
			"etcd.k3s.cattle.io/node-name": "server", "etcd.k3s.cattle.io/node-address": host.IP.String(),
		}))
		node := c.waitNode(t, "edge", hasAnnotations(map[string]string{"k3s.io/internal-dns": "edge.internal.example", "etcd.k3s.cattle.io/node-name": ""}))
		for _, role := range []string{"control-plane", "master", "etcd"} {
			if key := "node-role.kubernetes.io/" + role; server.Labels[key] != "true" || node.Labels[key] != "" {
				t.Errorf("%s is %q on the server and %q on the agent", key, server.Labels[key], node.Labels[key])
			}
		}
		if node.Labels["site"] != "east" || node.Labels["rack"] != "7" || len(node.Spec.Taints) != 1 || node.Spec.Taints[0].ToString() != "slow=disk:PreferNoSchedule" {
			t.Errorf("the agent registered with the labels %v and the taints %v", node.Labels, node.Spec.Taints)
		}
		secrets := []string{lab.Token, "example-token", c.AgentToken(t)[strings.LastIndex(c.AgentToken(t), ":")+1:]}
		checkRecordedConfig(t, server, secrets, "--node-external-dns edge.example.com --node-external-dns arc.example.net")
		if env := checkRecordedConfig(t, node, secrets, "--node-label site=east --node-label rack=7"); env["POSTERN_TOKEN"] != "********" {
			t.Errorf("node-env is %v", env)
		}
	})
	t.Run("each name and address routes through the tunnel", func(t *testing.T) {
		for _, name := range []string{"edge", "edge.internal.example", "far.example.org", "203.0.113.15"} {
			log := c.Log().FromNow()
			if got := c.kubeletStatusThroughEgress(t, name); got != http.StatusUnauthorized {
				t.Errorf("the kubelet at %s answers %d", name, got)
			}
			log.Wait(t, name+":10250", "via Session to edge")
		}
	})
	t.Run("a kubelet has only its own node's rights", func(t *testing.T) { c.checkKubeletRights(t, edge) })
	t.Run("addresses outlast a restart", func(t *testing.T) {
		agent.Stop(t)
		before := c.waitNode(t, "edge", edgeAddresses)
		agent.Restart(t)
		if err := edgeAddresses(c.waitKubeletWrite(t, before)); err != nil {
			t.Error(err)
		}
	})
	t.Run("removing a key removes its addresses and its annotation", func(t *testing.T) {
		agent.Args = slices.DeleteFunc(agent.Args, func(arg string) bool { return strings.HasPrefix(arg, "--node-external-") })
		agent.Restart(t)
		c.waitNode(t, "edge", hasAddresses("InternalIP="+edge.IP.String(), "InternalDNS=edge.internal.example", "Hostname=edge"))
		c.waitNode(t, "edge", hasAnnotations(map[string]string{"k3s.io/external-ip": "", "k3s.io/external-dns": ""}))
		waitKubeletCertificate(t, edge, []string{"edge.internal.example"}, []string{"far.example.org", "203.0.113.15"})
	})
	t.Run("a kubelet on one address and another port", func(t *testing.T) {
		c.waitPod(t, "web")
		args := slices.Clone(agent.Args)
		defer func() { agent.Args = args }()
		agent.Restart(t, "--kubelet-arg=address="+edge.IP.String())
		agent.WaitLog(t, "Started kubelet")
		c.WaitKubectl(t, "web is up", "logs", "web")
		if _, err := kubeletClient(edge).Get("https://127.0.0.1:10250"); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("the kubelet listens on loopback too: %v", err)
		}

		agent.Restart(t, "--kubelet-arg=port=10350")
		agent.WaitLog(t, "Started kubelet")
		log := c.Log().FromNow()
		c.WaitKubectl(t, "web is up", "logs", "web")
		log.Wait(t, edge.Address(10350), "via Session to edge")
		// Whatever takes the old port must not inherit the kubelet's way in.
		listener := edge.Listen(t, ":10250")
		defer func() { _ = listener.Close() }()
		if _, status := c.connect(t, edge.Address(10250)); status != http.StatusForbidden {
			t.Errorf("a CONNECT to the old port gets %d, want 403", status)
		}
	})
	t.Run("status, certificate and routes follow a new address", func(t *testing.T) {
		c.Apply(t, podOn("server", "local"))
		c.waitPod(t, "local")
		old := edge.IP.String()
		agent.Args = slices.DeleteFunc(agent.Args, func(arg string) bool { return strings.HasPrefix(arg, "--node-ip") })
		edge.Renumber(t)
		agent.Restart(t)
		c.waitNode(t, "edge", hasAddresses("InternalIP="+edge.IP.String(), "InternalIP="+edge.IP6.String(), "InternalDNS=edge.internal.example", "Hostname=edge"))
		waitKubeletCertificate(t, edge, []string{edge.IP.String()}, []string{old})
		log := c.Log().FromNow()
		c.waitExec(t, "web", "local", "timeout 20 wget -qO- "+podURL(c.waitPod(t, "local").Status.PodIP))
		log.Wait(t, edge.Address(10250), "via Session to edge")
	})
	t.Run("a deleted Node registers again", func(t *testing.T) {
		old := c.waitNode(t, "edge", takesPods)
		c.Kubectl(t, "delete", "node", "edge").OK(t)
		c.waitNode(t, "edge", func(node *corev1.Node) error {
			if node.UID == old.UID {
				return errors.New("it is still the old one")
			}
			return takesPods(node)
		})
		c.Apply(t, podOn("edge", "fresh"))
		c.waitExec(t, "fresh", "local", "timeout 20 wget -qO- "+podURL(c.waitPod(t, "local").Status.PodIP))
	})
	t.Run("disable leaves out CoreDNS", func(t *testing.T) {
		c.Kubectl(t, "-n", "kube-system", "get", "deployment", "coredns").Fails(t, "NotFound")
	})
}

// checkRecordedConfig checks the three annotations that record a node's configuration, and returns its environment.
func checkRecordedConfig(t *testing.T, node *corev1.Node, secrets []string, wantArgs string) (env map[string]string) {
	t.Helper()
	argsText, envText := node.Annotations["k3s.io/node-args"], node.Annotations["k3s.io/node-env"]
	var args []string
	if err := errors.Join(json.Unmarshal([]byte(argsText), &args), json.Unmarshal([]byte(envText), &env)); err != nil {
		t.Fatalf("%s has %s and %s: %v", node.Name, argsText, envText, err)
	}
	if line := strings.Join(args, " "); !strings.Contains(line, wantArgs) || !strings.Contains(line, "--token ********") {
		t.Errorf("node-args of %s lacks %q or a hidden token: %s", node.Name, wantArgs, argsText)
	}
	sum := sha256.Sum256([]byte(argsText + envText))
	if got, want := node.Annotations["k3s.io/node-config-hash"], base32.StdEncoding.EncodeToString(sum[:]); got != want {
		t.Errorf("node-config-hash is %s, want %s", got, want)
	}
	for _, secret := range secrets {
		if strings.Contains(fmt.Sprint(node.Annotations), secret) {
			t.Errorf("the annotations of %s hold the secret %s", node.Name, secret)
		}
	}
	return env
}

// connect sends a CONNECT to the egress socket.
func (c *cluster) connect(t *testing.T, target string) (net.Conn, int) {
	t.Helper()
	conn, err := net.Dial("unix", c.EgressSocket())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_, _ = fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", target)
	response, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: http.MethodConnect}) //nolint:bodyclose // it is conn
	if err != nil {
		t.Fatal(err)
	}
	return conn, response.StatusCode
}

// kubeletStatusThroughEgress also checks that the certificate is good for the name.
func (c *cluster) kubeletStatusThroughEgress(t *testing.T, name string) int {
	t.Helper()
	conn, status := c.connect(t, name+":10250")
	if status != http.StatusOK {
		return status
	}
	client := kubeletClient(c.Host)
	client.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	response, err := client.Get("https://" + name + ":10250/pods")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	if err := covers(response.TLS.PeerCertificates[0], []string{name}, nil); err != nil {
		t.Error(err)
	}
	return response.StatusCode
}

func (c *cluster) checkKubeletRights(t *testing.T, h *lab.Host) {
	as := func(program string) *lab.Cluster {
		return h.Cluster(flagValue(onlyProcess(t, h, program), "--kubeconfig"))
	}
	kubelet, proxy := as("kubelet"), as("kube-proxy")
	kubelet.Kubectl(t, "get", "node", h.Name).OK(t)
	kubelet.Kubectl(t, "get", "secrets", "-A").Fails(t, "Forbidden")
	kubelet.Kubectl(t, "label", "node", h.Name, "node-role.kubernetes.io/control-plane=true").Fails(t, "not allowed to modify labels")
	kubelet.Kubectl(t, "annotate", "node", "server", "a=b").Fails(t, "Forbidden")
	proxy.Kubectl(t, "get", "endpointslices").OK(t)
	proxy.Kubectl(t, "get", "pods").Fails(t, "Forbidden")
}
