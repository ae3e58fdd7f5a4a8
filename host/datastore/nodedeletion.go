package datastore

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/controllers"
)

const (
	// RoleLabel marks the Node of a member. A kubelet cannot give it to itself.
	RoleLabel = "node-role.kubernetes.io/etcd"
	// maxDeletionAge lets the next leader act on a deletion, but not so late that it would surprise.
	maxDeletionAge = time.Minute
)

// memberRemover removes a server's member when its Node is deleted.
type memberRemover struct {
	store *Store
	queue *controllers.Queue

	mu      sync.Mutex
	pending map[string]nodeDeletion // by node name
}

type nodeDeletion struct {
	node *corev1.Node
	// memberID keeps a late leader from removing a server that has since rejoined under the same name.
	memberID string
	at       time.Time
}

func newMemberRemover(s *Store) *memberRemover {
	return &memberRemover{store: s, queue: controllers.NewQueue("remove the etcd member of a deleted Node", s.log), pending: map[string]nodeDeletion{}}
}

func (*memberRemover) Name() string { return "etcd-members" }

func (d *memberRemover) Register(r *controllers.Registry) error {
	if !d.store.Embedded() {
		return nil
	}
	return errors.Join(
		r.Nodes(controllers.Handler[*corev1.Node]{Delete: d.deleted}),
		r.Lead(func(ctx context.Context) {
			d.queue.Run(ctx, func(ctx context.Context, name string) error { return d.remove(ctx, r.Client(), name) })
		}),
	)
}

func (d *memberRemover) deleted(node *corev1.Node) {
	m, err := d.store.started()
	if _, isServer := node.Labels[RoleLabel]; !isServer || err != nil {
		return
	}
	for _, member := range m.instance.Load().Server.Cluster().Members() {
		if member.Name == node.Name {
			d.mu.Lock()
			d.pending[node.Name] = nodeDeletion{node: node, memberID: member.ID.String(), at: time.Now()}
			d.mu.Unlock()
			d.queue.Add(node.Name)
		}
	}
}

func (d *memberRemover) remove(ctx context.Context, client kubernetes.Interface, name string) error {
	d.mu.Lock()
	gone := d.pending[name]
	d.mu.Unlock()
	if time.Since(gone.at) > maxDeletionAge {
		return nil
	}
	_, err := d.store.Remove(ctx, gone.memberID)
	switch {
	case errors.Is(err, ErrNoMember):
		return nil
	case !errors.Is(err, ErrQuorum):
		return err
	}
	d.store.log.Error("A server's Node was deleted, but its etcd member stays; once it is safe, run postern member remove "+name, "cause", err)
	now := metav1.Now()
	// The log has it too, so a failure here is no reason to try the removal again.
	_, _ = client.CoreV1().Events(metav1.NamespaceDefault).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{GenerateName: "etcd-member."},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: gone.node.UID},
		Type:           corev1.EventTypeWarning, Reason: "EtcdMemberNotRemoved", Message: err.Error(),
		Source:         corev1.EventSource{Component: "postern", Host: d.store.name},
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return nil
}
