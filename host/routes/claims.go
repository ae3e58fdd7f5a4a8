package routes

import "slices"

// claims remembers every object that claims a key, so that removing one never
// takes another's route with it. Its slices are replaced, never changed, and
// so may be read after the lock is released.
type claims[K, V comparable] map[K][]V

func (c claims[K, V]) add(key K, owner V) { c[key] = with(c[key], owner) }

func (c claims[K, V]) remove(key K, owner V) {
	if rest := without(c[key], owner); len(rest) > 0 {
		c[key] = rest
	} else {
		delete(c, key)
	}
}

// soleClaims is claims for very many keys, nearly all with one owner. That one
// is held without a slice, which saves a cache miss at each lookup.
type soleClaims[K, V comparable] struct {
	first   map[K]V
	further claims[K, V]
}

func newSoleClaims[K, V comparable]() soleClaims[K, V] {
	return soleClaims[K, V]{first: map[K]V{}, further: claims[K, V]{}}
}

func (c soleClaims[K, V]) add(key K, owner V) {
	if _, taken := c.first[key]; taken {
		c.further.add(key, owner)
	} else {
		c.first[key] = owner
	}
}

func (c soleClaims[K, V]) remove(key K, owner V) {
	switch others := c.further[key]; {
	case c.first[key] != owner:
		c.further.remove(key, owner)
	case len(others) == 0:
		delete(c.first, key)
	default:
		c.first[key] = others[0]
		c.further.remove(key, others[0])
	}
}

func with[V comparable](owners []V, owner V) []V {
	if slices.Contains(owners, owner) {
		return owners
	}
	return slices.Concat(owners, []V{owner})
}

func without[V comparable](owners []V, owner V) []V {
	i := slices.Index(owners, owner)
	if i < 0 {
		return owners
	}
	return slices.Concat(owners[:i], owners[i+1:])
}
