package controllers

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/postern-project/postern/host/internal/kubeapi"
)

// A Source lists and watches one kind of object. Every typed client is one.
type Source[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// OnlyNode narrows a Runner's Node informer to one name, which is all that a node may watch.
type OnlyNode string

// Where narrows source to the objects whose field has the value. An empty value narrows nothing.
func Where[L runtime.Object](source Source[L], field, value string) Source[L] {
	return kubeapi.Where[L](source, field, value)
}

// trimNode drops what no controller reads. Images and managed fields are most
// of a Node's size.
func trimNode(node *corev1.Node) *corev1.Node {
	trimmed := &corev1.Node{
		ObjectMeta: node.ObjectMeta,
		Spec:       node.Spec,
		Status: corev1.NodeStatus{
			Addresses:       node.Status.Addresses,
			Conditions:      node.Status.Conditions,
			DaemonEndpoints: node.Status.DaemonEndpoints,
		},
	}
	trimmed.ManagedFields = nil
	return trimmed
}
