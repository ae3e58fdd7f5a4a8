package controllers

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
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
