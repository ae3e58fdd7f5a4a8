package manifests

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const (
	recordPrefix = "/postern/manifests/"
	// forgetAfter is how long the record of a file that no server has stays, in case the file comes back or is disabled.
	forgetAfter = 30 * 24 * time.Hour
)

// A ref names an object as its file does.
type ref struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
}

func (o object) ref() ref { return ref{o.GetAPIVersion(), o.GetKind(), o.GetNamespace(), o.GetName()} }

func (r ref) String() string {
	return r.Kind + " " + strings.TrimPrefix(r.Namespace+"/"+r.Name, "/")
}

func (r ref) groupKind() schema.GroupKind {
	return schema.FromAPIVersionAndKind(r.APIVersion, r.Kind).GroupKind()
}

func (r ref) namespaceOrDefault() string { return cmp.Or(r.Namespace, metav1.NamespaceDefault) }

// same sees through a new apiVersion, and a namespace that is left out or means nothing.
func (r ref) same(other ref, namespaced bool) bool {
	return r.Name == other.Name && r.groupKind() == other.groupKind() && (!namespaced || r.namespaceOrDefault() == other.namespaceOrDefault())
}

// A record is what the cluster knows of the files at one path in the servers' folders.
type record struct {
	Path string `json:"path"`
	// Hash is that of the version in force, and is empty if there is none.
	Hash string `json:"hash,omitempty"`
	// Servers are those whose copy was that version when they last applied it.
	Servers []string `json:"servers,omitempty"`
	// Modified is the latest modification time of any copy that was applied.
	Modified time.Time `json:"modified,omitzero"`
	// Removed is when the last of Servers lost its copy.
	Removed time.Time `json:"removed,omitzero"`
	// DisabledBy is the server whose disable names the file.
	DisabledBy string `json:"disabledBy,omitempty"`
	// Objects may exist because of the file. They are written before they are applied, so a crash loses none.
	Objects []ref `json:"objects,omitempty"`
}

// A version is one server's copy of a file.
type version struct {
	hash     string
	modified time.Time
}

// admits says why a server may not apply its copy, if so. The copy that was written
// last wins, so an old one undoes nothing when its server restarts.
func (r record) admits(server string, v version, live []string) error {
	newer := v.modified.After(r.Modified)
	switch {
	case r.DisabledBy != "" && slices.Contains(live, r.DisabledBy):
		return fmt.Errorf("not applied, since server %s has it in disable; give all servers the same disable", r.DisabledBy)
	case r.DisabledBy != "" && !newer:
		return fmt.Errorf("not applied, since server %s, which is down, has it in disable; to apply it, touch it", r.DisabledBy)
	case r.Hash == "" || r.Hash == v.hash || newer || slices.Contains(r.Servers, server):
		return nil
	case len(r.Servers) == 0:
		return errors.New("not applied, since a later version was, which has been removed; to apply this one, touch it")
	}
	return fmt.Errorf("not applied, since server %s has a later version; copy that here, or touch this one to apply it", r.Servers[0])
}

// applying returns the record of a server's copy that is about to be applied.
func (r record) applying(server string, v version, objects []ref) record {
	if r.Hash != v.hash {
		r.Servers = nil
	}
	if !slices.Contains(r.Servers, server) {
		r.Servers = slices.Concat(r.Servers, []string{server})
	}
	if v.modified.After(r.Modified) {
		r.Modified = v.modified
	}
	r.Hash, r.Removed, r.DisabledBy = v.hash, time.Time{}, ""
	r.Objects = slices.Concat(without(r.Objects, objects), objects)
	return r
}

// removedFrom returns the record once a server has lost its copy.
func (r record) removedFrom(server string, now time.Time) record {
	if r.Servers = without(r.Servers, []string{server}); len(r.Servers) == 0 {
		r.Removed = now
	}
	return r
}

func without[T comparable](all, some []T) []T {
	drop := make(map[T]bool, len(some))
	for _, item := range some {
		drop[item] = true
	}
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return drop[item] })
}

// records are by path.
type records map[string]record

// wantedBesides returns the objects of the other files that some server has.
func (all records) wantedBesides(path string) (wanted []ref) {
	for _, r := range all {
		if r.Path != path && len(r.Servers) > 0 {
			wanted = append(wanted, r.Objects...)
		}
	}
	return wanted
}
