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
