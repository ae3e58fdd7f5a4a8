package apicache

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
)

var codec = protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)

// Decode reads a built-in object or list in the API's protobuf encoding.
func Decode(data []byte) (runtime.Object, error) { return runtime.Decode(codec, data) }

// Encode is the reverse of Decode. It leaves object as it is.
func Encode(object runtime.Object) ([]byte, error) {
	// The items of a list do not say what they are.
	kinds, _, err := scheme.Scheme.ObjectKinds(object)
	if err != nil {
		return nil, err
	}
	object = object.DeepCopyObject()
	object.GetObjectKind().SetGroupVersionKind(kinds[0])
	return runtime.Encode(codec, object)
}

// An Object is any built-in API object. Those in a Store are replaced, never changed.
type Object interface {
	runtime.Object
	metav1.Object
	Size() int
}

// An entry is the last answer to one question.
type entry struct {
	// list has no items. It is nil if the answer was one object.
	list  runtime.Object
	items map[string]Object
	size  int

	unsaved bool
	// saveAfter spares a flash disk a large list that keeps changing.
	saveAfter time.Time
}

// newEntry takes answer over.
func newEntry(answer runtime.Object) (*entry, error) {
	e, items := &entry{items: map[string]Object{}}, []runtime.Object{answer}
	if meta.IsListType(answer) {
		var err error
		if items, err = meta.ExtractListWithAlloc(answer); err == nil {
			err = meta.SetList(answer, nil)
		}
		if err != nil {
			return nil, err
		}
		e.list = answer
	}
	for _, item := range items {
		object, ok := item.(Object)
		if !ok {
			return nil, fmt.Errorf("%T is not an API object", item)
		}
		e.set(object)
	}
	return e, nil
}

func itemName(object Object) string { return object.GetNamespace() + "/" + object.GetName() }

func (e *entry) set(object Object) {
	e.remove(object)
	object.SetManagedFields(nil)
	e.items[itemName(object)] = object
	e.size += object.Size()
}

func (e *entry) remove(object Object) {
	if old, ok := e.items[itemName(object)]; ok {
		e.size -= old.Size()
		delete(e.items, itemName(object))
	}
}

// answer shares its objects with the entry.
func (e *entry) answer() (runtime.Object, error) {
	var items []runtime.Object
	for _, name := range slices.Sorted(maps.Keys(e.items)) {
		items = append(items, e.items[name])
	}
	if e.list == nil {
		return items[0], nil
	}
	list := e.list.DeepCopyObject()
	return list, meta.SetList(list, items)
}
