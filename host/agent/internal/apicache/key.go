// Package apicache keeps on disk what the API server has told a node's programs.
//
// It asks for nothing itself: its caller records the answers that pass by, so
// it holds only what the node may read, and costs the link nothing.
package apicache

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/postern-project/postern/host/agent/internal/offlineapi"
)

// A Client is a program with credentials of its own.
type Client = offlineapi.Client

// The programs whose reads are kept.
const (
	Kubelet   = offlineapi.Kubelet
	KubeProxy = offlineapi.KubeProxy
)

// A Key names a question. A list and the watch that follows it have the same Key.
// It is stored, so fields may be added but never renamed.
type Key struct {
	Client Client `json:"client"`
	// API is a path such as /api/v1 or /apis/storage.k8s.io/v1.
	API       string `json:"api"`
	Namespace string `json:"namespace,omitempty"`
	Resource  string `json:"resource"`
	// Name is empty for a list.
	Name   string `json:"name,omitempty"`
	Fields string `json:"fields,omitempty"`
	Labels string `json:"labels,omitempty"`
	// Token, if set, is a digest of what was asked of the service account Name.
	Token string `json:"token,omitempty"`
}

// Path is the URL path of the list or the object.
func (k Key) Path() string {
	path := k.API
	if k.Namespace != "" {
		path += "/namespaces/" + k.Namespace
	}
	if path += "/" + k.Resource; k.Name != "" {
		path += "/" + k.Name
	}
	return path
}

// fileName takes nothing from a request but through a hash.
func (k Key) fileName() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", []string{string(k.Client), k.Path(), k.Fields, k.Labels, k.Token}))
	return hex.EncodeToString(sum[:16]) + fileSuffix
}
