// Package registries reads registries.yaml, in k3s's format, and says where a registry's images come from.
package registries

import (
	"crypto/tls"
	"maps"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

const (
	// Any stands, in either map of the file, for each name that has no entry.
	Any       = "*"
	dockerHub = "docker.io"
	hubHost   = "registry-1.docker.io"
)

// hubNames all lead to Docker Hub, and files use each for its login.
var hubNames = []string{hubHost, dockerHub, "index.docker.io"}

// A File is what registries.yaml says. The zero value is an absent file.
type File struct {
	// Warnings name the entries that have no effect.
	Warnings []string

	mirrors map[string][]Endpoint // by lower-case name, as is configs
	configs map[string]Access
	lines   map[string]int // where each name, as it was written, first stands
}

// An Endpoint is one place that may have a registry's images.
type Endpoint struct {
	// URL ends where the repository's name begins, mostly in /v2.
	URL *url.URL
	Access
	Rewrites []Rewrite
}

// Access is how to connect to a host.
type Access struct {
	Login Login
	// TLS is nil for the system's roots and no client certificate.
	TLS *tls.Config
}

// A Login is zero for none.
type Login struct{ Username, Password, IdentityToken string }

// A Rewrite changes a repository's name.
type Rewrite struct {
	Pattern     *regexp.Regexp
	Replacement string
}

// Repository applies the first rewrite that matches.
func (e Endpoint) Repository(name string) string {
	for _, r := range e.Rewrites {
		if r.Pattern.MatchString(name) {
			return r.Pattern.ReplaceAllString(name, r.Replacement)
		}
	}
	return name
}

// Registries lists each name whose pulls the file changes. It may include Any.
func (f *File) Registries() []string { return slices.Sorted(maps.Keys(f.lines)) }

// Line returns where the file first speaks of one of its Registries.
func (f *File) Line(registry string) int { return f.lines[registry] }

// HasMirrors reports whether anything stands under mirrors.
func (f *File) HasMirrors() bool { return len(f.mirrors) > 0 }

// Mirrors returns a registry's endpoints in order, and whether it has an entry, which may be empty.
func (f *File) Mirrors(registry string) (endpoints []Endpoint, listed bool) {
	if endpoints, listed = f.mirrors[strings.ToLower(registry)]; !listed {
		endpoints, listed = f.mirrors[Any]
	}
	endpoints = slices.Clone(endpoints)
	for i := range endpoints {
		endpoints[i].Access = f.access(endpoints[i].URL.Host)
	}
	return endpoints, listed
}

// Default returns the registry itself.
func (f *File) Default(registry string) Endpoint {
	e := Endpoint{URL: &url.URL{Host: registry, Path: "/v2"}, Access: f.access(registry)}
	if registry == dockerHub {
		e.URL.Host = hubHost
	}
	// TLS settings of its own say that even a local registry speaks TLS.
	if e.URL.Scheme = defaultScheme(e.URL); f.configs[strings.ToLower(registry)].TLS != nil {
		e.URL.Scheme = "https"
	}
	return e
}

func (f *File) access(host string) Access {
	for _, name := range append(spellings(host), Any) {
		if access, found := f.configs[name]; found {
			return access
		}
	}
	return Access{}
}

// spellings returns the names that mean the same host, its own first.
func spellings(host string) []string {
	host = strings.ToLower(host)
	bare := strings.TrimSuffix(host, ":443")
	if slices.Contains(hubNames, bare) {
		return append([]string{host}, hubNames...)
	}
	return []string{host, bare, bare + ":443"}
}

func defaultScheme(u *url.URL) string {
	ip, _ := netip.ParseAddr(u.Hostname())
	if local := u.Hostname() == "localhost" || ip.IsLoopback(); local && u.Port() != "" && u.Port() != "443" {
		return "http"
	}
	return "https"
}

var hostPattern = regexp.MustCompile(`^(\w([\w.-]{0,251}\w)?|\[[0-9a-fA-F:.]{2,45}\])(:[1-9]\d{0,4})?$`)

// IsHost reports whether text is a host with or without a port, and so is safe in a URL and as a file's name.
func IsHost(text string) bool { return hostPattern.MatchString(text) }
