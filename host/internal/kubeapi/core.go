package kubeapi

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
)

// Core is all that an agent reads of the API.
type Core struct {
	Nodes Source[*corev1.NodeList]
	Pods  Source[*corev1.PodList] // of every namespace
	// Client is what the sources came from, for [NewInformer].
	Client any
}

// NewCore does not connect yet.
func NewCore(access *rest.Config) (Core, error) {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return Core{}, err
	}
	access = rest.CopyConfig(access)
	access.GroupVersion, access.APIPath = &corev1.SchemeGroupVersion, "/api"
	access.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(access)
	if err != nil {
		return Core{}, err
	}
	parameters := runtime.NewParameterCodec(scheme)
	return Core{
		Nodes: gentype.NewClientWithList("nodes", client, parameters, "",
			func() *corev1.Node { return &corev1.Node{} }, func() *corev1.NodeList { return &corev1.NodeList{} }),
		Pods: gentype.NewClientWithList("pods", client, parameters, "",
			func() *corev1.Pod { return &corev1.Pod{} }, func() *corev1.PodList { return &corev1.PodList{} }),
		Client: client,
	}, nil
}
