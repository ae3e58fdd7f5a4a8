//go:build linux

// Package attached_test attaches Postern to control planes that it does not run.
package attached_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/kubeconfig"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
)

const (
	namespace   = "postern-system"
	serverToken = "a-server-token-of-good-length"
	sockets     = "/etc/kubernetes/postern/"
)

var (
	etcd       = lab.GoProgram(".", "./integration/attached/etcd")
	testClient = lab.GoProgram("integration/bench/peers", "sigs.k8s.io/apiserver-network-proxy/cmd/test-client")
)

func TestMain(m *testing.M) { lab.Main(m, etcd, testClient, lab.PosternAgent, lab.NodeTools) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func shipped(name string) string { return filepath.Join(lab.Checkout(), "configs", name) }

// stock is a kube-apiserver that the test runs itself, with the shipped roles applied.
type stock struct {
	*lab.Cluster
	lab       *lab.Lab
	host      *lab.Host
	apiServer *lab.Process
	// ca signs for the API server, its users and its nodes alike, as kubeadm's does.
	ca     *pki.CA
	keeper *pki.Keeper
	// Kubeconfigs with no more than the shipped roles.
	forServer, forAgent string
}

func newStock(t *testing.T, egressConfig string) *stock {
	t.Helper()
	s := &stock{lab: lab.New(t)}
	s.host = s.lab.Host(t, "control")
	dir := filepath.Join(s.host.Dir, "pki")
	bundle, err := pki.NewBundle()
	must(t, err)
	must(t, bundle.Write(dir))
	authorities, err := pki.Open(dir)
	must(t, err)
	s.ca, s.keeper = authorities.Server, pki.NewKeeper(dir, 0, nil)

	serving := s.issue(t, "apiserver", pki.Spec{CommonName: "kube-apiserver", Hosts: []string{s.host.IP.String()}, Server: true})
	s.host.Start(t, etcd.Path(t), filepath.Join(s.host.Dir, "etcd"))
	s.apiServer = s.host.Start(t, lab.KubeProgram(t, "kube-apiserver"),
		"--etcd-servers=http://127.0.0.1:2379", "--authorization-mode=Node,RBAC", "--service-cluster-ip-range=10.96.0.0/12",
		"--tls-cert-file="+serving.CertFile, "--tls-private-key-file="+serving.KeyFile, "--client-ca-file="+s.ca.CertFile,
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file="+authorities.ServiceKeyFile,
		"--service-account-signing-key-file="+authorities.ServiceKeyFile, "--egress-selector-config-file="+shipped(egressConfig))
	s.Cluster = s.host.Cluster(s.kubeconfig(t, "admin", "system:masters"))
	s.awaitAPI(t)
	s.Apply(t, read(t, shipped("attached/rbac.yaml")))
	s.forServer = s.kubeconfig(t, "system:postern-server")
	s.forAgent = s.kubeconfig(t, "system:serviceaccount:"+namespace+":postern-agent")
	return s
}

func (s *stock) issue(t *testing.T, name string, spec pki.Spec) *pki.Leaf {
	t.Helper()
	leaf, err := s.keeper.Ensure(name, s.ca, spec)
	must(t, err)
	return leaf
}

func (s *stock) client(t *testing.T, user string, groups ...string) *pki.Leaf {
	t.Helper()
	return s.issue(t, strings.ReplaceAll(user, ":", "-"), pki.Spec{CommonName: user, Organizations: groups, Client: true})
}

func (s *stock) kubeconfig(t *testing.T, user string, groups ...string) string {
	t.Helper()
	leaf := s.client(t, user, groups...)
	access := kubeconfig.Access{Address: s.host.Address(6443), CAFile: s.ca.CertFile, CertFile: leaf.CertFile, KeyFile: leaf.KeyFile}
	must(t, access.WriteEmbedded(leaf.CertFile+".yaml", 0o600))
	return leaf.CertFile + ".yaml"
}

func (s *stock) awaitAPI(t *testing.T) {
	t.Helper()
	api := s.Client(t).Discovery().RESTClient()
	lab.Eventually(t, "the API server", func() error { return api.Get().AbsPath("/readyz").Do(t.Context()).Error() })
}

// node adds a host that nothing can dial, its Node, and a stand-in pod web-NAME.
func (s *stock) node(t *testing.T, name string) (*lab.Host, *corev1.Pod) {
	t.Helper()
	h := s.lab.Host(t, name)
	h.CutOff(t)
	s.StandInNode(t, h)
	return h, s.StandInPod(t, h, "web-"+name)
}

// agentPod stands in for the DaemonSet's pod on a node.
func (s *stock) agentPod(t *testing.T, h *lab.Host, name string) *corev1.Pod {
	t.Helper()
	return s.CreatePod(t, h, name, func(pod *corev1.Pod) {
		pod.Namespace, pod.Spec.ServiceAccountName = namespace, "postern-agent"
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsNonRoot: new(true), SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}}
		pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}}
	})
}

// project asks for a token as the kubelet would, and returns the agent's flag for it.
func (s *stock) project(t *testing.T, pod *corev1.Pod, audience string) string {
	t.Helper()
	answer, err := s.Client(t).CoreV1().ServiceAccounts(pod.Namespace).CreateToken(t.Context(), pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{
			Audiences:      []string{audience},
			BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
		},
	}, metav1.CreateOptions{})
	must(t, err)
	return "--service-account-token-file=" + s.host.WriteFile(t, pod.Name+"-"+audience+".token", answer.Status.Token)
}

// server is an attached `postern server`.
type server struct{ *lab.Process }

func startServer(t *testing.T, h *lab.Host, args ...string) server {
	t.Helper()
	return server{h.Start(t, append([]string{lab.Postern.Path(t), "server", "--data-dir=" + h.DataDir, "--debug"}, args...)...)}
}

func (s server) await(t *testing.T) server {
	t.Helper()
	s.WaitLog(t, "Postern server is ready")
	return s
}

func (s server) file(name string) string { return filepath.Join(s.Host.DataDir, "server", name) }

func (s server) url() string { return "https://" + s.Host.Address(9345) }

// startAgent gives each agent a data directory of its own, so that a host can run several.
func (s *stock) startAgent(t *testing.T, h *lab.Host, url string, args ...string) *lab.Agent {
	t.Helper()
	dir, err := os.MkdirTemp(h.Dir, "agent")
	must(t, err)
	line := []string{lab.Postern.Path(t), "agent", "--data-dir=" + dir, "--debug", "--kubeconfig=" + s.forAgent, "--server=" + url}
	return &lab.Agent{Process: h.Start(t, append(line, args...)...)}
}

func webOf(pod *corev1.Pod) string {
	return net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(lab.PodPort))
}

// connect opens a connection through an egress socket, as an API server does.
func connect(socket, target string) (net.Conn, error) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(lab.WaitLimit))
	_, _ = fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", target)
	response, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: http.MethodConnect})
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s", response.Status)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// ask makes one request on conn, closes it, and fails unless the answer holds want.
func ask(conn net.Conn, want string) error {
	defer conn.Close()
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	answer, err := io.ReadAll(conn)
	if err == nil && !strings.Contains(string(answer), want) {
		err = fmt.Errorf("the answer lacks %q: %q", want, answer)
	}
	return err
}

func reach(socket string, pod *corev1.Pod) error {
	conn, err := connect(socket, webOf(pod))
	if err != nil {
		return err
	}
	return ask(conn, pod.Name)
}

func awaitReach(t *testing.T, socket string, pod *corev1.Pod) {
	t.Helper()
	lab.Eventually(t, pod.Name+" through "+socket, func() error { return reach(socket, pod) })
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("want an error with %q, have: %v", part, err)
		}
	}
}

// awaitStatus waits until postern status prints want, whatever its exit status.
func awaitStatus(t *testing.T, h *lab.Host, want string) {
	t.Helper()
	lab.Eventually(t, "the status", func() error { return has(h.Postern(t, "status").Output(), want) })
}

func has(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("no %q in:\n%s", part, text)
	}
	return nil
}

func lacks(text, part string) error {
	if strings.Contains(text, part) {
		return fmt.Errorf("%q is in:\n%s", part, text)
	}
	return nil
}
