// Package kubeconfig writes kubeconfig files, and makes Postern's own API clients.
package kubeconfig

import (
	"io/fs"

	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/internal/kubeapi"
)

// Access is an API server's host and port, and the files that admit a client to it.
type Access struct {
	Address                   string
	CAFile, CertFile, KeyFile string
}

// Write stores a kubeconfig that names the files, so that its reader follows their renewal.
func (a Access) Write(path string) error { return kubeapi.Access(a).Write(path) }

// WriteEmbedded stores a kubeconfig that holds the credentials themselves.
func (a Access) WriteEmbedded(path string, mode fs.FileMode) error {
	return kubeapi.Access(a).WriteEmbedded(path, mode)
}

// Client returns a client for an API server on this machine. It does not connect yet.
func (a Access) Client() (*kubernetes.Clientset, error) {
	return kubernetes.NewForConfig(kubeapi.Access(a).RESTConfig())
}
