package manifests

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
)

const (
	// fileAnnotation names the file that last applied an object. One without it is never deleted.
	fileAnnotation = "postern.io/manifest"
	fieldManager   = "postern-manifests"
	// callTimeout leaves room for a webhook's longest.
	callTimeout = 35 * time.Second
)

var (
	errNoKind = errors.New("the cluster has no such kind; check apiVersion and kind, or install its CustomResourceDefinition")
	errNoHelm = errors.New("Postern has no Helm controller; put the output of helm template in this folder instead, or install a controller for this kind")
)

// api writes objects of any kind.
type api struct {
	client  kubernetes.Interface
	objects dynamic.Interface
	// kinds has what was looked up, by apiVersion. Asking for just those keeps another group's fault from mattering.
	kinds map[string][]metav1.APIResource
}

// afresh returns an api that sees the kinds that were added since.
func (a api) afresh() api {
	a.kinds = map[string][]metav1.APIResource{}
	return a
}

func (a api) find(ctx context.Context, r ref) (_ dynamic.ResourceInterface, namespaced bool, _ error) {
	version := schema.FromAPIVersionAndKind(r.APIVersion, r.Kind).GroupVersion()
	if _, known := a.kinds[r.APIVersion]; !known {
		root := "/apis"
		if version.Group == "" {
			root = "/api"
		}
		var list metav1.APIResourceList
		body, err := a.client.Discovery().RESTClient().Get().AbsPath(path.Join(root, r.APIVersion)).SetHeader("Accept", "application/json").DoRaw(ctx)
		if err == nil {
			err = json.Unmarshal(body, &list)
		}
		if err != nil && !apierrors.IsNotFound(err) {
			return nil, false, err
		}
		a.kinds[r.APIVersion] = list.APIResources
	}
	for _, resource := range a.kinds[r.APIVersion] {
		if resource.Kind != r.Kind || strings.Contains(resource.Name, "/") {
			continue
		}
		objects := a.objects.Resource(version.WithResource(resource.Name))
		if resource.Namespaced {
			return objects.Namespace(r.namespaceOrDefault()), true, nil
		}
		return objects, false, nil
	}
	return nil, false, errNoKind
}

func (a api) apply(ctx context.Context, file string, o object) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	objects, namespaced, err := a.find(ctx, o.ref())
	if errors.Is(err, errNoKind) && o.ref().groupKind().Group == "helm.cattle.io" {
		return errNoHelm
	}
	if err != nil {
		return err
	}
	want := o.DeepCopy()
	if !namespaced {
		want.SetNamespace("")
	}
	annotations := want.GetAnnotations()
	if annotations == nil {
		annotations = map[string]string{}
	}
	annotations[fileAnnotation] = file
	want.SetAnnotations(annotations)
	_, err = objects.Apply(ctx, want.GetName(), want, metav1.ApplyOptions{FieldManager: fieldManager, Force: true})
	return err
}

// delete leaves an object that is among wanted, or that no manifest has written.
func (a api) delete(ctx context.Context, r ref, wanted []ref) (deleted bool, _ error) {
	if r.groupKind() == (schema.GroupKind{Kind: "Namespace"}) && slices.Contains([]string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic}, r.Name) {
		return false, nil // the API server would refuse for ever
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	objects, namespaced, err := a.find(ctx, r)
	if errors.Is(err, errNoKind) || err == nil && slices.ContainsFunc(wanted, func(other ref) bool { return r.same(other, namespaced) }) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	// A name that no path can hold was never applied, and would fail here for ever.
	if strings.ContainsAny(r.Name+r.Namespace, "/%") || strings.Trim(r.Name, ".") == "" {
		return false, nil
	}
	have, err := objects.Get(ctx, r.Name, metav1.GetOptions{})
	if err == nil && have.GetAnnotations()[fileAnnotation] != "" {
		err = objects.Delete(ctx, r.Name, metav1.DeleteOptions{
			Preconditions: metav1.NewUIDPreconditions(string(have.GetUID())), PropagationPolicy: new(metav1.DeletePropagationBackground),
		})
		deleted = err == nil
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("cannot delete %s: %w", r, err)
	}
	return deleted, nil
}
