package metricsapi

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/postern-project/postern/host/controllers"
)

const (
	apiServiceName = "v1beta1." + v1beta1.GroupName
	namespace      = metav1.NamespaceSystem
	serviceName    = "postern-metrics"
	roleName       = "postern:metrics-reader"

	// An API server that starts deletes an APIService with this label that is not its own. So none is left
	// for a release that cannot serve it, where it would break discovery and the deletion of namespaces.
	expiryLabel = "kube-aggregator.kubernetes.io/automanaged"
	// madeLabel says that it was Postern that set expiryLabel.
	madeLabel = "postern.io/metrics-api"

	apiServiceJSON = `{"apiVersion":"apiregistration.k8s.io/v1","kind":"APIService",
"metadata":{"name":"` + apiServiceName + `","labels":{"` + expiryLabel + `":"onstart","` + madeLabel + `":"true"}},
"spec":{"group":"metrics.k8s.io","version":"v1beta1","groupPriorityMinimum":100,"versionPriority":100,
"service":{"namespace":"` + namespace + `","name":"` + serviceName + `","port":443},"insecureSkipTLSVerify":true}}`
)

var apiServices = schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}

// apiService is what matters of the APIService of metrics.k8s.io.
type apiService struct {
	controllers.Identity

	// backend is NAMESPACE/NAME of its Service.
	backend  string
	labelled bool
	// unavailable says why, and is empty if it is available.
	unavailable string
}

func (s *apiService) ours() bool { return s.backend == namespace+"/"+serviceName }

func apiServiceOf(from *unstructured.Unstructured) *apiService {
	backend := func(field string) string {
		value, _, _ := unstructured.NestedString(from.Object, "spec", "service", field)
		return value
	}
	s := &apiService{
		Identity: controllers.Identity{Name: from.GetName(), UID: from.GetUID(), ResourceVersion: from.GetResourceVersion()},
		backend:  backend("namespace") + "/" + backend("name"), labelled: from.GetLabels()[madeLabel] != "",
		unavailable: "the API server has not checked it yet",
	}
	conditions, _, _ := unstructured.NestedSlice(from.Object, "status", "conditions")
	for _, condition := range conditions {
		if c, _ := condition.(map[string]any); c["type"] == "Available" {
			if s.unavailable = fmt.Sprint(c["reason"], ": ", c["message"]); c["status"] == "True" {
				s.unavailable = ""
			}
		}
	}
	return s
}

// objects writes what leads the API server here.
type objects struct {
	client      kubernetes.Interface
	apiServices dynamic.ResourceInterface
	// byEndpoint is set for an API server that dials endpoints, and so refuses an ExternalName.
	byEndpoint bool
}

func except(err error, harmless func(error) bool) error {
	if harmless(err) {
		return nil
	}
	return err
}

// register creates the APIService last, and never replaces one. Its certificate goes
// unchecked since the connection does not leave the egress socket.
func (o objects) register(ctx context.Context) error {
	labels := map[string]string{}
	for _, role := range []string{"view", "edit", "admin"} {
		labels["rbac.authorization.k8s.io/aggregate-to-"+role] = "true"
	}
	_, err := o.client.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{Name: roleName, Labels: labels},
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{v1beta1.GroupName}, Resources: []string{"nodes", "pods"}, Verbs: []string{"get", "list"}}},
	}, metav1.CreateOptions{})
	if err := errors.Join(except(err, apierrors.IsAlreadyExists), o.ensureService(ctx)); err != nil {
		return err
	}
	var object unstructured.Unstructured
	if err := object.UnmarshalJSON([]byte(apiServiceJSON)); err != nil {
		return err
	}
	_, err = o.apiServices.Create(ctx, &object, metav1.CreateOptions{FieldManager: "postern"})
	return except(err, apierrors.IsAlreadyExists)
}

// ensureService makes a Service without a ClusterIP, so that nodes get no rules for it.
func (o objects) ensureService(ctx context.Context) error {
	want := corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: address}
	if o.byEndpoint {
		want = corev1.ServiceSpec{Type: corev1.ServiceTypeClusterIP, ClusterIP: corev1.ClusterIPNone, Ports: []corev1.ServicePort{{Name: "https", Port: 443}}}
	}
	services := o.client.CoreV1().Services(namespace)
	have, err := services.Get(ctx, serviceName, metav1.GetOptions{})
	if except(err, apierrors.IsNotFound) != nil {
		return err
	}
	if err != nil || have.Spec.Type != want.Type || have.Spec.ExternalName != want.ExternalName ||
		o.byEndpoint && !slices.ContainsFunc(have.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == 443 }) {
		if err := o.deleteService(ctx); err != nil {
			return err
		}
		if _, err := services.Create(ctx, &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: serviceName}, Spec: want}, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	if !o.byEndpoint {
		return nil
	}
	_, err = o.client.DiscoveryV1().EndpointSlices(namespace).Create(ctx, &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: serviceName, Labels: map[string]string{discoveryv1.LabelServiceName: serviceName, discoveryv1.LabelManagedBy: "postern.io"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{address}}},
		Ports:       []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(443))}},
	}, metav1.CreateOptions{})
	return except(err, apierrors.IsAlreadyExists)
}

// unregister deletes the APIService only as it was seen, since an operator may have taken it over since.
func (o objects) unregister(ctx context.Context, seen *apiService) error {
	err := o.apiServices.Delete(ctx, apiServiceName, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &seen.UID, ResourceVersion: &seen.ResourceVersion}})
	return except(err, apierrors.IsNotFound)
}

// handOver keeps an APIService that an operator applied over ours from being deleted at the next start.
func (o objects) handOver(ctx context.Context) error {
	patch := `{"metadata":{"labels":{"` + expiryLabel + `":null,"` + madeLabel + `":null}}}`
	_, err := o.apiServices.Patch(ctx, apiServiceName, types.MergePatchType, []byte(patch), metav1.PatchOptions{FieldManager: "postern"})
	return except(err, apierrors.IsNotFound)
}

func (o objects) deleteService(ctx context.Context) error {
	return errors.Join(
		except(o.client.DiscoveryV1().EndpointSlices(namespace).Delete(ctx, serviceName, metav1.DeleteOptions{}), apierrors.IsNotFound),
		except(o.client.CoreV1().Services(namespace).Delete(ctx, serviceName, metav1.DeleteOptions{}), apierrors.IsNotFound))
}

func (o objects) deleteTheRest(ctx context.Context) error {
	return errors.Join(o.deleteService(ctx), except(o.client.RbacV1().ClusterRoles().Delete(ctx, roleName, metav1.DeleteOptions{}), apierrors.IsNotFound))
}
