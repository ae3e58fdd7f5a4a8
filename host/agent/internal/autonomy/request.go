package autonomy

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/postern-project/postern/host/agent/internal/apicache"
)

// A verb sorts requests by what is done with them.
type verb int

const (
	// verbOther is passed on, and fails while the node is offline.
	verbOther verb = iota
	verbGet
	verbList
	verbWatch
	verbToken
	verbPodStatus
)

// A request is one call to the API.
type request struct {
	verb   verb
	key    apicache.Key
	method string
	url    url.URL // without a host
	header http.Header
	body   []byte
}

func newRequest(client apicache.Client, method string, target url.URL, header http.Header, body []byte) *request {
	r := &request{key: apicache.Key{Client: client}, method: method, url: target, header: header, body: body}
	var version schema.GroupVersion
	parts := strings.Split(strings.TrimPrefix(target.Path, "/"), "/")
	switch {
	case len(parts) > 2 && parts[0] == "api":
		version.Version, r.key.API, parts = parts[1], "/api/"+parts[1], parts[2:]
	case len(parts) > 3 && parts[0] == "apis":
		version = schema.GroupVersion{Group: parts[1], Version: parts[2]}
		r.key.API, parts = "/apis/"+version.String(), parts[3:]
	}
	// "as=" asks for a table or for metadata alone.
	if !scheme.Scheme.IsVersionRegistered(version) || len(parts) > 5 || strings.Contains(header.Get("Accept"), "as=") {
		return r
	}
	if len(parts) > 2 && parts[0] == "namespaces" {
		r.key.Namespace, parts = parts[1], parts[2:]
	}
	r.key.Resource = parts[0]
	if len(parts) > 1 {
		r.key.Name = parts[1]
	}
	query := target.Query()
	switch {
	case r.key.Path() != target.Path && len(parts) < 3, r.key.Resource == "leases":
	case method == http.MethodGet && len(parts) == 1:
		r.verb, r.key.Fields, r.key.Labels = verbList, query.Get("fieldSelector"), query.Get("labelSelector")
		if watch, _ := strconv.ParseBool(query.Get("watch")); watch {
			r.verb = verbWatch
		}
	case method == http.MethodGet && len(parts) == 2:
		r.verb = verbGet
	case len(parts) != 3:
	case method == http.MethodPatch && parts[0] == "pods" && parts[2] == "status":
		r.verb = verbPodStatus
	case method == http.MethodPost && parts[0] == "serviceaccounts" && parts[2] == "token":
		if r.key.Token = tokenDigest(body); r.key.Token != "" {
			r.verb = verbToken
		}
	}
	return r
}

// tokenDigest is empty unless the token is for one pod, with which it can be removed.
func tokenDigest(body []byte) string {
	object, _ := runtime.Decode(scheme.Codecs.UniversalDeserializer(), body)
	asked, ok := object.(*authenticationv1.TokenRequest)
	if !ok || asked.Spec.BoundObjectRef == nil || asked.Spec.BoundObjectRef.Kind != "Pod" {
		return ""
	}
	sum := sha256.Sum256([]byte(asked.Spec.String()))
	return hex.EncodeToString(sum[:16])
}

// requestFor asks the question at key again.
func requestFor(key apicache.Key) *request {
	query := url.Values{}
	if key.Name == "" {
		query = url.Values{"fieldSelector": {key.Fields}, "labelSelector": {key.Labels}}
	}
	return newRequest(key.Client, http.MethodGet, url.URL{Path: key.Path(), RawQuery: query.Encode()}, http.Header{}, nil)
}

// isKept is false for one pod or Node, which is found in its list, where a watch keeps it fresh.
func (r *request) isKept() bool {
	return r.verb == verbList || r.verb == verbToken || r.verb == verbGet && r.key.Resource != "pods" && r.key.Resource != "nodes"
}

func (r *request) readsEndpoints() bool {
	return (r.verb == verbList || r.verb == verbWatch) && r.key.Resource == "endpointslices"
}

func (r *request) removeParameters(names ...string) {
	query := r.url.Query()
	for _, name := range names {
		query.Del(name)
	}
	r.url.RawQuery = query.Encode()
}
