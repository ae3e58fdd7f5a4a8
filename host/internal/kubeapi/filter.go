package kubeapi

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// Where narrows source to the objects whose field has the value. An empty value narrows nothing.
func Where[L runtime.Object](source Source[L], field, value string) Source[L] {
	if value == "" {
		return source
	}
	return filtered[L]{source, fields.OneTermEqualSelector(field, value).String()}
}

type filtered[L runtime.Object] struct {
	source   Source[L]
	selector string
}

func (f filtered[L]) List(ctx context.Context, opts metav1.ListOptions) (L, error) {
	opts.FieldSelector = f.selector
	return f.source.List(ctx, opts)
}

func (f filtered[L]) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	opts.FieldSelector = f.selector
	return f.source.Watch(ctx, opts)
}
