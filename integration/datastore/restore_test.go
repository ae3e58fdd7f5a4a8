//go:build linux

package datastore

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/integration/lab"
)

const webService = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 4
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
      - name: web
        image: ` + lab.BusyboxImage + `
        command: [sh, -c, "mkdir -p /www; hostname >/www/index.html; exec httpd -f -p 8080 -h /www"]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30096}]
`

func runPod(t *testing.T, s *lab.Server, name, node string) {
	t.Helper()
	s.Apply(t, fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  nodeName: %s
  terminationGracePeriodSeconds: 0
  containers: [{name: main, image: %s, command: [sh, -c, "echo I am %[1]s; exec sleep 86400"]}]
`, name, node, lab.BusyboxImage))
	s.WaitKubectl(t, "I am "+name, "logs", name)
}

func waitServing(t *testing.T, l *lab.Lab, s *lab.Server, hosts []*lab.Host) {
	t.Helper()
	s.WaitKubectl(t, "4", "get", "deployment", "web", "-o", "jsonpath={.status.readyReplicas}")
	for _, h := range hosts {
		lab.Eventually(t, "the NodePort on "+h.Name, func() error {
			page, err := l.Hub.Get("http://" + h.Address(30096))
			if err == nil && !strings.HasPrefix(page, "web-") {
				err = fmt.Errorf("got %q", page)
			}
			return err
		})
	}
}

// waitAlive waits for a new heartbeat of each kubelet, since a snapshot holds their old Ready conditions.
func waitAlive(t *testing.T, s *lab.Server, hosts ...*lab.Host) {
	t.Helper()
	since, client := metav1.NowMicro(), s.Client(t)
	for _, h := range hosts {
		lab.Eventually(t, "a heartbeat of "+h.Name, func() error {
			lease, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), h.Name, metav1.GetOptions{})
			if err == nil && lease.Spec.RenewTime.Before(&since) {
				err = fmt.Errorf("the last was at %s", lease.Spec.RenewTime)
			}
			return err
		})
		s.WaitKubectl(t, "True", "get", "node", h.Name, "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
	}
}

func TestRestoreWhileTheOtherServersRun(t *testing.T) {
	l := lab.New(t)
	servers := startCluster(t, l.NodeHost, []string{"--debug=false", "--disable=coredns"}, "server-1", "server-2", "server-3")
	first, others := servers[0], servers[1:]
	edge := l.NodeHost(t, "edge")
	edge.StartAgent(t, first, "--debug=false").WaitReady(t)
	hosts := []*lab.Host{first.Host, others[0].Host, others[1].Host, edge}
	first.Apply(t, webService)
	runPod(t, first, "before", edge.Name)
	waitServing(t, l, first, hosts)

	zip := save(t, first, "--snapshot-compress")
	created := postern[[]snapshot.File](t, first.Host, "etcd-snapshot", "ls")[0].Created
	if want := fmt.Sprintf("on-demand-server-1-%d.zip", created.Unix()); zip != filepath.Join(dirOf(first.Host).Snapshots(), want) {
		t.Fatalf("saved %s, want %s", zip, want)
	}
	first.WaitKubectl(t, fmt.Sprintf("%q: %q", snapshot.AnnotationLatest, created.Format("2006-01-02T15:04:05Z")), "get", "node", first.Host.Name, "-o", "json")
	runPod(t, first, "other", edge.Name)

	first.Stop(t)
	var logs []lab.Log
	for _, s := range others {
		logs = append(logs, s.Log().FromNow())
	}
	resetInIsolation(t, first, others, restoreFrom(zip))
	for _, log := range logs {
		for _, sign := range []string{"mismatch", "rejected connection", "failed to find remote peer", "was reset"} {
			if lines := log.Lines(sign); len(lines) > 0 {
				t.Fatalf("a running server met the one being restored: %s", lines[0])
			}
		}
	}
	// The old cluster is unharmed, and the agent's kubelet has failed over to it.
	others[0].WaitKubectl(t, "I am other", "logs", "other")
	waitAlive(t, others[0], edge)

	for _, s := range others {
		s.Stop(t)
		must(t, os.RemoveAll(dirOf(s.Host).DB()))
	}
	for _, s := range servers {
		s.Restart(t)
	}
	waitReady(t, servers...)
	waitVoters(t, first, "server-1", "server-2", "server-3")
	waitAlive(t, first, hosts...)
	waitServing(t, l, first, hosts)
	runPod(t, others[1], "after", edge.Name)
	for _, s := range servers {
		s.WaitKubectl(t, "I am before", "logs", "before")
		s.WaitKubectl(t, "I am after", "logs", "after")
		s.Kubectl(t, "get", "pod", "other").Fails(t, "NotFound")
	}
	lab.Eventually(t, "the container of the pod that is gone to stop", func() error {
		lines := edge.Run(t, "sh", "-c", "cat /proc/[0-9]*/cmdline").Stdout
		if sleepers := strings.Count(lines, "sleep\x0086400\x00"); sleepers != 2 {
			return fmt.Errorf("%d pods sleep on the agent, want before and after", sleepers)
		}
		return nil
	})
}
