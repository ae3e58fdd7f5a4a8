//go:build linux

package main

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationv1 "k8s.io/client-go/applyconfigurations/coordination/v1"

	"github.com/postern-project/postern/integration/lab"
)

const manifest = `
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {app: %[1]s}}
spec:
  nodeName: %[4]s
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: %[2]s
    command:
    - sh
    - -c
    - echo "Hello from pod $HOSTNAME" > /tmp/index.html; echo "serving on port %[3]d"; exec httpd -f -v -p %[3]d -h /tmp
    readinessProbe: {tcpSocket: {port: %[3]d}, periodSeconds: 1}
`

func (r *tour) startStandInPod() {
	fmt.Printf("No kubelet runs: %s.\n", lab.NodeTools.Err())
	fmt.Println("A plain web server at a pod's address stands in for the pod, so kubectl logs and exec, and the two shops, are left out.")
	r.edge.StartAgent(r.t, r.server, "--disable-kubelet").WaitReady(r.t)
	r.server.StandInNode(r.t, r.edge)
	r.server.StandInPod(r.t, r.edge, podName, func(pod *corev1.Pod) {
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
			Name: pod.Spec.Containers[0].Name, Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
		}}
	})

	// Without a heartbeat the controller manager would evict the pod from under the user.
	leases := r.server.Client(r.t).CoordinationV1().Leases(corev1.NamespaceNodeLease)
	go wait.UntilWithContext(r.t.Context(), func(ctx context.Context) {
		lease := coordinationv1.Lease(r.edge.Name, corev1.NamespaceNodeLease).WithSpec(coordinationv1.LeaseSpec().WithRenewTime(metav1.NowMicro()))
		_, _ = leases.Apply(ctx, lease, metav1.ApplyOptions{FieldManager: "tour"}) // the next beat tries again
	}, 10*time.Second)
}
