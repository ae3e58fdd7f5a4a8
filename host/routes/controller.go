package routes

import (
	"errors"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/controllers"
)

// Controller returns the controller that fills the index.
func (x *Index) Controller() controllers.Controller { return controller{x} }

type controller struct{ *Index }

func (controller) Name() string { return "routes" }

func (c controller) Register(r *controllers.Registry) error {
	core, discovery := r.Client().CoreV1(), r.Client().DiscoveryV1()
	return errors.Join(
		r.Nodes(controllers.Handler[*corev1.Node]{
			Set:    func(n *corev1.Node) { c.SetNode(NodeOf(n)) },
			Delete: func(n *corev1.Node) { c.DeleteNode(NodeOf(n)) },
		}),
		controllers.Watch(r, core.Pods(""), PodOf,
			controllers.Handler[*Pod]{Set: c.SetPod, Delete: c.DeletePod}),
		controllers.Watch(r, core.Services(""), ServiceOf,
			controllers.Handler[*Service]{Set: c.SetService, Delete: c.DeleteService}),
		controllers.Watch(r, discovery.EndpointSlices(""), EndpointSliceOf,
			controllers.Handler[*EndpointSlice]{Set: c.SetEndpointSlice, Delete: c.DeleteEndpointSlice}),
	)
}
