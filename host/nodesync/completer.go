package nodesync

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/nodeinfo"
)

const (
	// uninitializedTaint is how a kubelet with an external cloud provider waits for its addresses.
	uninitializedTaint = "node.cloudprovider.kubernetes.io/uninitialized"
	rolePrefix         = "node-role.kubernetes.io/"

	etcdNameAnnotation    = "etcd.k3s.cattle.io/node-name"
	etcdAddressAnnotation = "etcd.k3s.cattle.io/node-address"
)

// Completer gives each Node the addresses and annotations of its description,
// and a server's Node its role labels. It leaves alone Nodes that never joined.
type Completer struct {
	Joined       Joined
	EmbeddedEtcd bool
	// ExternalCloud leaves to a cloud controller the addresses and the taint of each node that waits for one.
	ExternalCloud bool
	Log           *slog.Logger
}

// Name implements controllers.Controller.
func (Completer) Name() string { return "node-completer" }

// Register implements controllers.Controller.
func (c Completer) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("write a Node's addresses, annotations and roles", c.Log)
	c.Joined.OnChange(queue.Add)
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) { queue.Add(node.Name) }}); err != nil {
		return err
	}
	return r.Lead(func(ctx context.Context) {
		queue.Run(ctx, func(ctx context.Context, name string) error {
			node, err := r.NodeLister().Get(name)
			if err == nil {
				err = c.complete(ctx, r.Client().CoreV1().Nodes(), node)
			}
			if apierrors.IsNotFound(err) {
				return nil
			}
			return err
		})
	})
}

type nodePatch struct {
	Metadata metadataPatch `json:"metadata"`
	Spec     *specPatch    `json:"spec,omitempty"`
	Status   *statusPatch  `json:"status,omitempty"`
}

type metadataPatch struct {
	ResourceVersion string             `json:"resourceVersion,omitempty"`
	Labels          map[string]*string `json:"labels,omitempty"`
	Annotations     map[string]*string `json:"annotations,omitempty"`
}

type specPatch struct {
	Taints []corev1.Taint `json:"taints"`
}

type statusPatch struct {
	Addresses []corev1.NodeAddress `json:"addresses"`
}

func (c Completer) complete(ctx context.Context, nodes typedcorev1.NodeInterface, node *corev1.Node) error {
	d, joined := c.Joined.Description(node.Name)
	if !joined {
		return nil
	}
	send := func(patch nodePatch, subresource ...string) error {
		body, err := json.Marshal(patch)
		if err == nil {
			node, err = nodes.Patch(ctx, node.Name, types.MergePatchType, body, metav1.PatchOptions{FieldManager: "postern"}, subresource...)
		}
		return err
	}
	ours := !d.TunnelOnly && (!c.ExternalCloud || !d.ExternalCloud)
	// Addresses go first: once the taint is off, pods come and need them.
	want := addresses(d)
	if i := slices.IndexFunc(node.Status.Addresses, isAlias); i >= 0 {
		want = append(want, node.Status.Addresses[i])
	}
	if ours && !slices.Equal(node.Status.Addresses, want) {
		if err := send(nodePatch{Status: &statusPatch{want}}, "status"); err != nil {
			return err
		}
	}
	patch := nodePatch{Metadata: metadataPatch{
		Labels:      changes(node.Labels, c.roles(node.Name)),
		Annotations: changes(node.Annotations, c.annotations(d)),
	}}
	taints := slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(t corev1.Taint) bool { return t.Key == uninitializedTaint })
	if ours && len(taints) < len(node.Spec.Taints) {
		// The list is replaced whole, so it must not have changed meanwhile.
		patch.Spec, patch.Metadata.ResourceVersion = &specPatch{taints}, node.ResourceVersion
	}
	if patch.Spec == nil && len(patch.Metadata.Labels)+len(patch.Metadata.Annotations) == 0 {
		return nil
	}
	return send(patch)
}

// annotations also clears etcd's from a node that is no member, since a kubelet can write any annotation.
func (c Completer) annotations(d nodeinfo.Description) map[string]string {
	want := d.NodeAnnotations()
	want[etcdNameAnnotation], want[etcdAddressAnnotation] = "", ""
	if c.EmbeddedEtcd && c.Joined.IsServer(d.Name) && len(d.InternalIPs) > 0 {
		want[etcdNameAnnotation], want[etcdAddressAnnotation] = d.Name, d.InternalIPs[0].String()
	}
	return want
}

func (c Completer) roles(name string) map[string]string {
	if !c.Joined.IsServer(name) {
		return nil
	}
	roles := map[string]string{rolePrefix + "control-plane": "true", rolePrefix + "master": "true"}
	if c.EmbeddedEtcd {
		roles[datastore.RoleLabel] = "true"
	}
	return roles
}

// addresses lists a node's addresses in k3s's order.
func addresses(d nodeinfo.Description) []corev1.NodeAddress {
	var list []corev1.NodeAddress
	add := func(kind corev1.NodeAddressType, values ...string) {
		for _, value := range values {
			if address := (corev1.NodeAddress{Type: kind, Address: value}); !slices.Contains(list, address) {
				list = append(list, address)
			}
		}
	}
	for _, ip := range d.InternalIPs {
		add(corev1.NodeInternalIP, ip.String())
	}
	for _, ip := range d.ExternalIPs {
		add(corev1.NodeExternalIP, ip.String())
	}
	add(corev1.NodeInternalDNS, d.InternalDNS...)
	add(corev1.NodeExternalDNS, d.ExternalDNS...)
	add(corev1.NodeHostName, d.Name)
	return list
}

// changes returns the merge patch that gives have the values in want, where an empty one means absent.
func changes(have, want map[string]string) map[string]*string {
	patch := map[string]*string{}
	for key, value := range want {
		switch old, present := have[key]; {
		case value == "" && present:
			patch[key] = nil
		case value != old:
			patch[key] = &value
		}
	}
	return patch
}
