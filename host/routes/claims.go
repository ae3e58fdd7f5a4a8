package routes

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// claimOp says whether an object's claims are being added or removed.
type claimOp int

const (
	addClaim    claimOp = 1
	removeClaim claimOp = -1
)

// An object is a Node, a Pod, a Service or an EndpointSlice, with the key that it is held under.
type object[K comparable] interface{ id() (K, types.UID) }

func (n *Node) id() (string, types.UID)             { return n.Name, n.UID }
func (p *Pod) id() (objectKey, types.UID)           { return objectKey{p.Namespace, p.Name}, p.UID }
func (s *Service) id() (objectKey, types.UID)       { return objectKey{s.Namespace, s.Name}, s.UID }
func (s *EndpointSlice) id() (objectKey, types.UID) { return objectKey{s.Namespace, s.Name}, s.UID }

// put replaces the object of that name, with its claims, and returns the former one.
func put[K comparable, T object[K]](all map[K]T, o T, claim func(claimOp, T)) T {
	key, _ := o.id()
	old, held := all[key]
	if all[key] = o; held {
		claim(removeClaim, old)
	}
	claim(addClaim, o)
	return old
}

// drop removes an object and its claims, unless another has taken its name.
func drop[K comparable, T object[K]](all map[K]T, o T, claim func(claimOp, T)) {
	key, uid := o.id()
	if old, held := all[key]; held {
		if _, oldUID := old.id(); oldUID == uid {
			delete(all, key)
			claim(removeClaim, old)
		}
	}
}

// claims remembers every object that claims a key, so that removing one never
// takes another's route with it. Its slices are replaced, never changed, and
// so may be read after the lock is released.
type claims[K, V comparable] map[K][]V

func (c claims[K, V]) apply(op claimOp, key K, owner V) {
	if c[key] = changed(op, c[key], owner); len(c[key]) == 0 {
		delete(c, key)
	}
}

func changed[V comparable](op claimOp, owners []V, owner V) []V {
	switch i := slices.Index(owners, owner); {
	case op == addClaim && i < 0:
		return slices.Concat(owners, []V{owner})
	case op == removeClaim && i >= 0:
		return slices.Concat(owners[:i], owners[i+1:])
	}
	return owners
}

// soleClaims is claims for very many keys, nearly all with one owner. That one
// is held without a slice, which saves a cache miss at each lookup.
type soleClaims[K, V comparable] struct {
	first   map[K]V
	further claims[K, V]
}

func (c soleClaims[K, V]) apply(op claimOp, key K, owner V) {
	switch first, taken := c.first[key]; {
	case op == addClaim && !taken:
		c.first[key] = owner
	case op == addClaim || first != owner:
		c.further.apply(op, key, owner)
	case len(c.further[key]) == 0:
		delete(c.first, key)
	default:
		c.first[key] = c.further[key][0]
		c.further.apply(op, key, c.first[key])
	}
}
