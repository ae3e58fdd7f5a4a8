package metricsapi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/routes"
)

const (
	groupVersion = v1beta1.GroupName + "/v1beta1"
	maxCause     = 400
)

var errNoRate = errors.New("it is not running, or too new; try again in 15 s")

// api answers the API server, which has authenticated and authorized the client.
type api struct {
	index  *routes.Index
	synced <-chan struct{}
	cache  *cache
}

func kind(name string) metav1.TypeMeta { return metav1.TypeMeta{APIVersion: groupVersion, Kind: name} }

func (a api) handler() http.Handler {
	const root = "/apis/" + groupVersion
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+root, func(w http.ResponseWriter, _ *http.Request) {
		verbs := []string{"get", "list"}
		writeJSON(w, http.StatusOK, metav1.APIResourceList{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"}, GroupVersion: groupVersion,
			APIResources: []metav1.APIResource{{Name: "nodes", Kind: "NodeMetrics", Verbs: verbs}, {Name: "pods", Kind: "PodMetrics", Namespaced: true, Verbs: verbs}},
		})
	})
	// Without these two, the API server logs an error every minute.
	mux.HandleFunc("GET /openapi/v2", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, json.RawMessage(`{"swagger":"2.0","info":{"title":"metrics.k8s.io","version":"v1beta1"},"paths":{}}`))
	})
	mux.HandleFunc("GET /openapi/v3", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, json.RawMessage(`{"paths":{}}`))
	})
	mux.Handle(root+"/nodes", answer(a.synced, "nodes", a.listNodes))
	mux.Handle(root+"/nodes/{name}", answer(a.synced, "nodes", a.getNode))
	mux.Handle(root+"/pods", answer(a.synced, "pods", a.listPods))
	mux.Handle(root+"/namespaces/{namespace}/pods", answer(a.synced, "pods", a.listPods))
	mux.Handle(root+"/namespaces/{namespace}/pods/{name}", answer(a.synced, "pods", a.getPod))
	return mux
}

func answer[T any](synced <-chan struct{}, plural string, find func(*http.Request) (T, *apierrors.StatusError)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-synced:
		default:
			refuse(w, apierrors.NewServiceUnavailable("this server is still starting"))
			return
		}
		if watch := r.URL.Query().Get("watch"); watch != "" && watch != "false" && watch != "0" {
			refuse(w, apierrors.NewMethodNotSupported(v1beta1.Resource(plural), "watch"))
		} else if r.Method != http.MethodGet {
			refuse(w, apierrors.NewMethodNotSupported(v1beta1.Resource(plural), r.Method))
		} else if found, err := find(r); err != nil {
			refuse(w, err)
		} else {
			writeJSON(w, http.StatusOK, found)
		}
	}
}

func refuse(w http.ResponseWriter, err *apierrors.StatusError) {
	status := err.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	writeJSON(w, int(status.Code), status)
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value)
}

// noMetrics is a NotFound that says why. The cause may hold a node's words.
func noMetrics(plural, name string, cause error) *apierrors.StatusError {
	err := apierrors.NewNotFound(v1beta1.Resource(plural), name)
	err.ErrStatus.Message = fmt.Sprintf("no metrics for %s: %s", name, plaintext.Line(cause.Error(), maxCause))
	return err
}

func (a api) listNodes(r *http.Request) (*v1beta1.NodeMetricsList, *apierrors.StatusError) {
	wanted, err := parseSelection(r.URL.Query(), nodeFields(&routes.Node{}))
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	nodes := slices.DeleteFunc(a.index.Nodes(), func(n *routes.Node) bool {
		return !wanted.labels.Matches(n.Labels) || !wanted.fields.Matches(nodeFields(n))
	})
	slices.SortFunc(nodes, func(a, b *routes.Node) int { return cmp.Compare(a.Name, b.Name) })
	readings := a.cache.get(r.Context(), nodes)
	list := &v1beta1.NodeMetricsList{TypeMeta: kind("NodeMetricsList"), Items: []v1beta1.NodeMetrics{}}
	for _, node := range nodes {
		if metrics, err := nodeMetrics(node, readings[node.Name]); err == nil {
			list.Items = append(list.Items, *metrics)
		}
	}
	return list, nil
}

func (a api) getNode(r *http.Request) (*v1beta1.NodeMetrics, *apierrors.StatusError) {
	node := a.index.Node(r.PathValue("name"))
	if node == nil {
		return nil, apierrors.NewNotFound(corev1.Resource("nodes"), r.PathValue("name"))
	}
	metrics, err := nodeMetrics(node, a.cache.get(r.Context(), []*routes.Node{node})[node.Name])
	if err != nil {
		return nil, noMetrics("nodes", node.Name, err)
	}
	return metrics, nil
}

func (a api) listPods(r *http.Request) (*v1beta1.PodMetricsList, *apierrors.StatusError) {
	wanted, err := parseSelection(r.URL.Query(), podFields(&routes.Pod{}))
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	pods := slices.DeleteFunc(a.index.Pods(r.PathValue("namespace")), func(p *routes.Pod) bool {
		return !wanted.labels.Matches(p.Labels) || !wanted.fields.Matches(podFields(p))
	})
	slices.SortFunc(pods, func(a, b *routes.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	readings := a.cache.get(r.Context(), a.nodesOf(pods...))
	list := &v1beta1.PodMetricsList{TypeMeta: kind("PodMetricsList"), Items: []v1beta1.PodMetrics{}}
	for _, pod := range pods {
		if metrics, err := podMetrics(pod, readings[pod.Node]); err == nil {
			list.Items = append(list.Items, *metrics)
		}
	}
	return list, nil
}

func (a api) getPod(r *http.Request) (*v1beta1.PodMetrics, *apierrors.StatusError) {
	pod := a.index.Pod(r.PathValue("namespace"), r.PathValue("name"))
	if pod == nil {
		return nil, apierrors.NewNotFound(corev1.Resource("pods"), r.PathValue("name"))
	}
	metrics, err := podMetrics(pod, a.cache.get(r.Context(), a.nodesOf(pod))[pod.Node])
	if err != nil {
		return nil, noMetrics("pods", pod.Name, err)
	}
	return metrics, nil
}

func (a api) nodesOf(pods ...*routes.Pod) []*routes.Node {
	nodes := map[string]*routes.Node{}
	for _, pod := range pods {
		if node := a.index.Node(pod.Node); node != nil && !pod.Finished {
			nodes[node.Name] = node
		}
	}
	return slices.Collect(maps.Values(nodes))
}

func nodeMetrics(node *routes.Node, from reading) (*v1beta1.NodeMetrics, error) {
	s := from.usage.node()
	if s == nil || s.window == 0 {
		return nil, cmp.Or(from.err, errNoRate)
	}
	return &v1beta1.NodeMetrics{
		TypeMeta:   kind("NodeMetrics"),
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: maps.Collect(node.Labels.All()), CreationTimestamp: metav1.Now()},
		Timestamp:  metav1.NewTime(s.at), Window: metav1.Duration{Duration: s.window}, Usage: s.resources(),
	}, nil
}

// podMetrics is given the reading of the pod's own node, so no node speaks for another's pods.
func podMetrics(pod *routes.Pod, from reading) (*v1beta1.PodMetrics, error) {
	if from.err != nil {
		return nil, fmt.Errorf("node %s: %w", pod.Node, from.err)
	}
	containers := from.usage[types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}]
	if len(containers) == 0 || pod.Finished {
		return nil, errNoRate
	}
	metrics := &v1beta1.PodMetrics{
		TypeMeta:   kind("PodMetrics"),
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, Labels: maps.Collect(pod.Labels.All()), CreationTimestamp: metav1.Now()},
	}
	for _, name := range slices.Sorted(maps.Keys(containers)) {
		s := containers[name]
		if s.window == 0 {
			return nil, errNoRate // an autoscaler would take a part for the whole
		}
		if metrics.Timestamp.IsZero() || s.at.Before(metrics.Timestamp.Time) {
			metrics.Timestamp, metrics.Window.Duration = metav1.NewTime(s.at), s.window
		}
		metrics.Containers = append(metrics.Containers, v1beta1.ContainerMetrics{Name: name, Usage: s.resources()})
	}
	return metrics, nil
}

func (s *sample) resources() corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU:    *resource.NewScaledQuantity(int64(math.Round(s.cores*1e9)), resource.Nano),
		corev1.ResourceMemory: *resource.NewQuantity(s.memory, resource.BinarySI),
	}
}
