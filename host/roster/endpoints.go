package roster

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/join"
)

const (
	serviceName = "kubernetes"
	portName    = "https"
	managerName = "postern"
)

// publisher keeps the endpoints of the kubernetes Service, one for each live server.
type publisher struct {
	roster *Roster
	// ipv4 is the Service's family. Servers of the other cannot be its endpoints.
	ipv4 bool
	log  *slog.Logger
}

func (publisher) Name() string { return "kubernetes-endpoints" }

func (p publisher) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("publish the servers as endpoints of the kubernetes Service", p.log)
	p.roster.servers.OnChange(func(string) { queue.Add(serviceName) })
	// Watching our own slice brings it back if someone edits or deletes it.
	touch := func(*discoveryv1.EndpointSlice) { queue.Add(serviceName) }
	own := controllers.Where(r.Client().DiscoveryV1().EndpointSlices(metav1.NamespaceDefault), "metadata.name", serviceName)
	whole := func(s *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice { return s }
	if err := controllers.Watch(r, own, whole, controllers.Handler[*discoveryv1.EndpointSlice]{Set: touch, Delete: touch}); err != nil {
		return err
	}
	return r.Lead(func(ctx context.Context) {
		queue.Add(serviceName)
		queue.Run(ctx, func(ctx context.Context, _ string) error { return p.publish(ctx, r.Client()) })
	})
}

func (p publisher) publish(ctx context.Context, client kubernetes.Interface) error {
	wanted, subsets := endpointsOf(p.roster.Live(), p.ipv4)
	api := client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault)
	for _, want := range wanted {
		err := put(ctx, api, want, func(have *discoveryv1.EndpointSlice) bool {
			same := equality.Semantic.DeepEqual(have.Endpoints, want.Endpoints) && equality.Semantic.DeepEqual(have.Ports, want.Ports) && maps.Equal(have.Labels, want.Labels)
			have.Endpoints, have.Ports, have.Labels = want.Endpoints, want.Ports, want.Labels
			return !same
		})
		if err != nil {
			return err
		}
	}
	all, err := api.List(ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelManagedBy + "=" + managerName + "," + discoveryv1.LabelServiceName + "=" + serviceName})
	if err != nil {
		return err
	}
	for _, have := range all.Items {
		if !slices.ContainsFunc(wanted, func(want *discoveryv1.EndpointSlice) bool { return want.Name == have.Name }) {
			if err := api.Delete(ctx, have.Name, metav1.DeleteOptions{}); err != nil {
				return err
			}
		}
	}
	return publishEndpoints(ctx, client, subsets)
}

//nolint:staticcheck // Endpoints is deprecated, but scripts and older network plugins still read it.
func publishEndpoints(ctx context.Context, client kubernetes.Interface, subsets []corev1.EndpointSubset) error {
	want := &corev1.Endpoints{
		ObjectMeta: metav1.ObjectMeta{Name: serviceName, Labels: map[string]string{discoveryv1.LabelSkipMirror: "true"}},
		Subsets:    subsets,
	}
	return put(ctx, client.CoreV1().Endpoints(metav1.NamespaceDefault), want, func(have *corev1.Endpoints) bool {
		same := equality.Semantic.DeepEqual(have.Subsets, subsets)
		have.Subsets = subsets
		return !same
	})
}

// endpointsOf groups the servers by port, since a slice has one port for all its addresses.
//
//nolint:staticcheck // see publishEndpoints
func endpointsOf(servers []join.Server, ipv4 bool) (wanted []*discoveryv1.EndpointSlice, subsets []corev1.EndpointSubset) {
	byPort := map[int32][]netip.Addr{}
	for _, server := range servers {
		if ip := server.API.Addr(); ip.IsGlobalUnicast() && ip.Is4() == ipv4 {
			byPort[int32(server.API.Port())] = append(byPort[int32(server.API.Port())], ip)
		}
	}
	for i, port := range slices.Sorted(maps.Keys(byPort)) {
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Name: serviceName, Labels: map[string]string{
				discoveryv1.LabelServiceName: serviceName, discoveryv1.LabelManagedBy: managerName,
			}},
			AddressType: discoveryv1.AddressTypeIPv6,
			Ports:       []discoveryv1.EndpointPort{{Name: new(portName), Port: new(port), Protocol: new(corev1.ProtocolTCP)}},
		}
		if ipv4 {
			slice.AddressType = discoveryv1.AddressTypeIPv4
		}
		if i > 0 {
			slice.Name += "-" + strconv.Itoa(int(port))
		}
		subset := corev1.EndpointSubset{Ports: []corev1.EndpointPort{{Name: portName, Port: port, Protocol: corev1.ProtocolTCP}}}
		slices.SortFunc(byPort[port], netip.Addr.Compare)
		for _, ip := range slices.Compact(byPort[port]) {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip.String()}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}})
			subset.Addresses = append(subset.Addresses, corev1.EndpointAddress{IP: ip.String()})
		}
		wanted, subsets = append(wanted, slice), append(subsets, subset)
	}
	return wanted, subsets
}

type objects[T metav1.Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

// put creates want, or updates what is there if edit changes it. It writes nothing
// otherwise, so an unchanged cluster restarts without passing any webhook.
func put[T metav1.Object](ctx context.Context, api objects[T], want T, edit func(have T) (changed bool)) error {
	have, err := api.Get(ctx, want.GetName(), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		_, err = api.Create(ctx, want, metav1.CreateOptions{})
	case err == nil && edit(have):
		_, err = api.Update(ctx, have, metav1.UpdateOptions{})
	}
	return err
}
