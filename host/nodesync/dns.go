package nodesync

import (
	"cmp"
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path"
	"slices"
	"strings"
	"text/template"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
)

// CoreDNSImage is the image of the cluster's DNS.
const CoreDNSImage = "registry.k8s.io/coredns/coredns:v1.12.1"

const (
	// revisionAnnotation marks an object as ours, and holds a hash of what we last wrote.
	revisionAnnotation = "postern.io/manifest-revision"
	dnsCheckEvery      = time.Minute
)

//go:embed coredns.yaml
var corednsManifest string

// DNS installs CoreDNS, or removes it when it is disabled. It rewrites an
// object only when our own version of it changes, so an operator's edits stay
// until then, and it never touches one that it did not make.
type DNS struct {
	Config *config.Config
	Log    *slog.Logger
}

// Name implements controllers.Controller.
func (DNS) Name() string { return "coredns" }

// Register implements controllers.Controller.
func (d DNS) Register(r *controllers.Registry) error {
	objects, err := dnsObjects(d.Config.ClusterDomain, d.Config.ClusterDNS, dnsImage(d.Config.SystemDefaultRegistry))
	if err != nil {
		return err
	}
	wanted := !slices.Contains(d.Config.Disable, "coredns")
	queue := controllers.NewQueue("keep the cluster's DNS", d.Log)
	return r.Lead(func(ctx context.Context) {
		queue.Add("coredns")
		again := time.AfterFunc(dnsCheckEvery, func() { queue.Add("coredns") })
		defer again.Stop()
		queue.Run(ctx, func(ctx context.Context, _ string) error {
			again.Reset(dnsCheckEvery)
			var errs []error
			for _, object := range objects {
				if err := applyOrDelete(ctx, r.Client().CoreV1().RESTClient(), object, wanted); err != nil {
					errs = append(errs, fmt.Errorf("%s %s: %w", object.GetKind(), object.GetName(), err))
				}
			}
			return errors.Join(errs...)
		})
	})
}

// dnsImage puts registry, unless it is empty, in the place of the image's own.
func dnsImage(registry string) string {
	own, repository, _ := strings.Cut(CoreDNSImage, "/")
	return cmp.Or(registry, own) + "/" + repository
}

func dnsObjects(domain string, addresses []netip.Addr, image string) ([]*unstructured.Unstructured, error) {
	var text strings.Builder
	err := template.Must(template.New("coredns").Parse(corednsManifest)).Execute(&text, struct {
		Domain, Image string
		Addresses     []netip.Addr
	}{domain, image, addresses})
	if err != nil {
		return nil, err
	}
	var objects []*unstructured.Unstructured
	for document := range strings.SplitSeq(text.String(), "\n---\n") {
		object := &unstructured.Unstructured{}
		if err := yaml.Unmarshal([]byte(document), &object.Object); err != nil {
			return nil, err
		}
		sum := sha256.Sum256([]byte(document))
		object.SetAnnotations(map[string]string{revisionAnnotation: hex.EncodeToString(sum[:8])})
		objects = append(objects, object)
	}
	return objects, nil
}

func applyOrDelete(ctx context.Context, api rest.Interface, object *unstructured.Unstructured, wanted bool) error {
	at := func(r *rest.Request) *rest.Request {
		return r.AbsPath(objectPath(object)).SetHeader("Accept", "application/json")
	}
	var have metav1.PartialObjectMetadata
	body, err := at(api.Get()).DoRaw(ctx)
	exists := err == nil
	if exists {
		err = json.Unmarshal(body, &have)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	revision, ours := have.Annotations[revisionAnnotation]
	switch {
	case exists && !ours, !exists && !wanted:
		return nil
	case !wanted:
		return at(api.Delete()).Do(ctx).Error()
	case revision == object.GetAnnotations()[revisionAnnotation]:
		return nil
	}
	if body, err = object.MarshalJSON(); err != nil {
		return err
	}
	return at(api.Patch(types.ApplyPatchType)).Param("fieldManager", "postern").Param("force", "true").Body(body).Do(ctx).Error()
}

// objectPath is right for the kinds in our manifest, whose plurals all just add an s.
func objectPath(object *unstructured.Unstructured) string {
	parts := []string{"/apis", object.GetAPIVersion()}
	if object.GetAPIVersion() == "v1" {
		parts[0] = "/api"
	}
	if namespace := object.GetNamespace(); namespace != "" {
		parts = append(parts, "namespaces", namespace)
	}
	return path.Join(append(parts, strings.ToLower(object.GetKind())+"s", object.GetName())...)
}
