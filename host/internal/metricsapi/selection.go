package metricsapi

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/routes"
)

// A selection is what a list asks for.
type selection struct {
	labels labels.Selector
	fields fields.Selector
}

func parseSelection(query url.Values, known fields.Set) (s selection, err error) {
	if s.labels, err = labels.Parse(query.Get("labelSelector")); err != nil {
		return s, err
	}
	if s.fields, err = fields.ParseSelector(query.Get("fieldSelector")); err != nil {
		return s, err
	}
	for _, term := range s.fields.Requirements() {
		if !known.Has(term.Field) {
			return s, fmt.Errorf("metrics cannot be selected by the field %q, only by %s", term.Field, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
	}
	return s, nil
}

func nodeFields(n *routes.Node) fields.Set { return fields.Set{"metadata.name": n.Name} }

func podFields(p *routes.Pod) fields.Set {
	return fields.Set{"metadata.name": p.Name, "metadata.namespace": p.Namespace, "spec.nodeName": p.Node}
}
