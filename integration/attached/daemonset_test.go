//go:build linux

package attached_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/kubeconfig"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
)

const podUser = 65532

// awaitPod returns the pod on a node that a label selects, once it is the only one and ready.
func awaitPod(t *testing.T, api kubernetes.Interface, selector, node string) (pod *corev1.Pod) {
	t.Helper()
	lab.Eventually(t, selector+" on "+node, func() error {
		list, err := api.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{LabelSelector: selector, FieldSelector: "spec.nodeName=" + node})
		if err != nil {
			return err
		}
		if len(list.Items) != 1 {
			return fmt.Errorf("there are %d such pods", len(list.Items))
		}
		if pod = &list.Items[0]; len(pod.Status.ContainerStatuses) == 0 || !pod.Status.ContainerStatuses[0].Ready {
			return fmt.Errorf("its status is %+v", pod.Status)
		}
		return nil
	})
	return pod
}

// installServerPod follows docs/attached.md on a control-plane machine.
func installServerPod(t *testing.T, h *lab.Host) {
	t.Helper()
	dir := filepath.Join(h.DataDir, "server", "tls")
	authorities, err := pki.Open(dir)
	must(t, err)
	leaf, err := pki.NewKeeper(t.TempDir(), 0, nil).Ensure("user", authorities.Client, pki.Spec{CommonName: "system:postern-server", Client: true})
	must(t, err)
	access := kubeconfig.Access{Address: "127.0.0.1:6443", CAFile: authorities.Server.CertFile, CertFile: leaf.CertFile, KeyFile: leaf.KeyFile}
	h.WriteFile(t, "/etc/postern/token", serverToken+"\n")
	h.WriteFile(t, "/etc/postern/config.yaml", read(t, shipped("attached-server.yaml")))
	must(t, access.WriteEmbedded(h.Path("/etc/postern/kubeconfig.yaml"), 0o600))
	h.Run(t, "mkdir", "-p", sockets, "/var/lib/postern").OK(t)
	h.Run(t, "chown", "-R", fmt.Sprint(podUser), "/etc/postern", sockets, "/var/lib/postern").OK(t)
	h.WriteFile(t, "/etc/kubernetes/manifests/postern-server.yaml", read(t, shipped("attached/server-pod.yaml")))
}

// A managed Postern supplies the kubelets and the pod network here. Its API server is
// pointed at the attached server's socket, so its own tunnels carry nothing.
func TestShippedManifestsRunInRealPods(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	control, edge := l.NodeHost(t, "control"), l.NodeHost(t, "edge")
	for _, h := range []*lab.Host{control, edge} {
		lab.Image{Name: "docker.io/library/postern:dev", Program: lab.Postern.Path(t), Files: map[string]string{"/postern-agent": lab.PosternAgent.Path(t)}}.AddTo(t, h)
	}
	edge.CutOff(t, control)
	must(t, os.MkdirAll(control.Path("/etc/kubernetes/manifests"), 0o755))
	cluster := control.StartServer(t, "--debug=false", "--disable=coredns", "--egress-selector-mode=disabled",
		"--config="+control.WriteFile(t, "managed.yaml", ""), "--kubelet-arg=pod-manifest-path=/etc/kubernetes/manifests",
		"--kube-apiserver-arg=egress-selector-config-file="+shipped("attached/egress-grpc.yaml"))
	edge.StartAgent(t, cluster, "--debug=false")
	api := cluster.Client(t)

	cluster.Apply(t, read(t, shipped("attached/rbac.yaml")))
	installServerPod(t, control)
	awaitPod(t, api, "app.kubernetes.io/name=postern-server", "control")
	cluster.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {app: web}}, spec: {nodeName: edge, containers: [{name: web, image: %q,
		command: [sh, -c, "echo hello from the edge; echo web >/tmp/index.html; httpd -f -p 8080 -h /tmp"]}]}}`, lab.BusyboxImage))
	web := awaitPod(t, api, "app=web", "edge")
	cluster.Kubectl(t, "logs", "web").Fails(t, "no agent is connected for node edge")

	cluster.Kubectl(t, "-n", namespace, "create", "configmap", "postern-agent",
		"--from-literal=server=https://"+control.Address(9345), "--from-file=ca.crt=/var/lib/postern/server/tls/tunnel-ca.crt").OK(t)
	cluster.Apply(t, read(t, shipped("attached/agent.yaml")))
	const agents = "app.kubernetes.io/name=postern-agent"
	old := awaitPod(t, api, agents, "edge")

	t.Run("kubectl logs and exec", func(t *testing.T) {
		must(t, has(cluster.Kubectl(t, "logs", "web").OK(t), "hello from the edge"))
		must(t, has(cluster.Kubectl(t, "-n", namespace, "logs", old.Name).OK(t), "Postern agent is ready"))
		if user := cluster.Kubectl(t, "-n", namespace, "exec", old.Name, "--", "id", "-u").OK(t); strings.TrimSpace(user) != fmt.Sprint(podUser) {
			t.Errorf("the agent runs as user %s", user)
		}
	})

	t.Run("a rolling update fails no new dial", func(t *testing.T) {
		socket := control.Path(sockets + "http-connect.sock")
		awaitReach(t, socket, web)
		var (
			dials   atomic.Int64
			updated atomic.Bool
			dialers sync.WaitGroup
			faults  [4][]error
		)
		// The dials go on from before the update until after the old pod is gone.
		for i := range faults {
			dialers.Go(func() {
				for range time.Tick(40 * time.Millisecond) {
					if updated.Load() && dials.Load() >= 1000 || t.Context().Err() != nil {
						return
					}
					dials.Add(1)
					if err := reach(socket, web); err != nil {
						faults[i] = append(faults[i], err)
					}
				}
			})
		}
		cluster.Kubectl(t, "-n", namespace, "rollout", "restart", "daemonset/postern-agent").OK(t)
		for awaitPod(t, api, agents, "edge").UID == old.UID {
			cluster.Kubectl(t, "-n", namespace, "wait", "--for=delete", "--timeout=170s", "pod/"+old.Name).OK(t)
		}
		during := dials.Load()
		updated.Store(true)
		dialers.Wait()
		failed := slices.Concat(faults[:]...)
		t.Logf("%d of %d dials failed; %d were made while the update ran", len(failed), dials.Load(), during)
		must(t, errors.Join(failed...))
		log := cluster.Kubectl(t, "-n", "kube-system", "logs", "postern-server-control").OK(t)
		must(t, has(log, `Tunnel agent is draining" node=edge`))
	})
}
