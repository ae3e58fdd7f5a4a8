//go:build linux

package node

import (
	"context"
	"reflect"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/host/process"
)

// registerWithin is how long a kubelet that has just started is left to register by itself.
const registerWithin = 30 * time.Second

// followMembership returns when ctx ends or a server has told of other cluster settings.
// Meanwhile it restarts the kubelet when the agent has joined again after its
// Node was deleted: a kubelet registers only once, and would run on unseen.
func (n *Node) followMembership(ctx context.Context, kubelet *process.Child) {
	var due <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-n.rejoined:
			if !reflect.DeepEqual(n.cluster, n.agent.Cluster()) {
				n.log.Info("The cluster's settings have changed; restarting this node's programs")
				return
			}
			due = time.After(registerWithin - time.Since(kubelet.Status().Since))
		case reload := <-n.agent.Reloads():
			n.reload(ctx, reload)
		case <-due:
			switch err := n.getOwnNode(ctx); {
			case apierrors.IsNotFound(err):
				n.log.Info("This node has joined but has no Node; restarting the kubelet, so that it registers")
				kubelet.Restart()
			case err != nil:
				due = time.After(retryEvery)
			}
		}
	}
}

func (n *Node) getOwnNode(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, registerWithin)
	defer cancel()
	rest, err := clientcmd.BuildConfigFromFlags("", n.agent.Files().KubeletKubeconfig)
	if err != nil {
		return err
	}
	client, err := corev1.NewForConfig(rest)
	if err != nil {
		return err
	}
	_, err = client.Nodes().Get(ctx, n.self.Name, metav1.GetOptions{})
	return err
}
