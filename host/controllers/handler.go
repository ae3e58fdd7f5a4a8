package controllers

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

// A Handler receives the objects of one informer, one call at a time. It must
// not change them. Either function may be nil.
type Handler[T metav1.ObjectMetaAccessor] struct {
	// Set is called with each new or changed object.
	Set func(T)
	// Delete is called with the last known state of an object that is gone,
	// also when another of the same name took its place between two lists.
	Delete func(T)
}

func (h Handler[T]) events() cache.ResourceEventHandler {
	call := func(f func(T), obj any) {
		if tombstone, ok := obj.(cache.DeletedFinalStateUnknown); ok {
			obj = tombstone.Obj
		}
		if typed, ok := obj.(T); ok && f != nil {
			f(typed)
		}
	}
	uid := func(obj any) types.UID { return obj.(T).GetObjectMeta().GetUID() }
	return cache.ResourceEventHandlerFuncs{
		AddFunc: func(obj any) { call(h.Set, obj) },
		UpdateFunc: func(old, obj any) {
			if uid(old) != uid(obj) {
				call(h.Delete, old)
			}
			call(h.Set, obj)
		},
		DeleteFunc: func(obj any) { call(h.Delete, obj) },
	}
}

// Identity is all that an informer's cache needs of an object. A type that
// embeds it can stand in the cache for an API type many times its size.
type Identity struct {
	Namespace       string
	Name            string
	UID             types.UID
	ResourceVersion string
}

// IdentityOf returns the identity of an API object.
func IdentityOf(m *metav1.ObjectMeta) Identity {
	return Identity{Namespace: m.Namespace, Name: m.Name, UID: m.UID, ResourceVersion: m.ResourceVersion}
}

// GetObjectMeta implements metav1.ObjectMetaAccessor.
func (id *Identity) GetObjectMeta() metav1.Object {
	return &metav1.ObjectMeta{Namespace: id.Namespace, Name: id.Name, UID: id.UID, ResourceVersion: id.ResourceVersion}
}
