// Package attach holds what the two ends share when Postern serves a cluster
// that it does not run. The packages below it are the parts of each end.
package attach

import (
	"crypto/x509"
	"fmt"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// UnknownServer, as an ID in a list of servers, says that the list may lack some.
// No agent ever finds it, so each goes on searching behind its seed.
const UnknownServer = handshake.UnknownServer

// Module provides the *rest.Config and the kubernetes.Interface. Neither connects.
var Module = fx.Module("attach", fx.Provide(RESTConfig, NewClient))

// RESTConfig reads what the key kubeconfig names.
func RESTConfig(cfg *config.Config) (access *rest.Config, err error) { return kubeapi.Configured(cfg) }

// NewClient returns a client of the cluster.
func NewClient(access *rest.Config) (kubernetes.Interface, error) {
	client, err := kubernetes.NewForConfig(access)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig: its credentials cannot be used: %w", err)
	}
	return client, nil
}

// OfNode reports whether Kubernetes takes the certificate for a node's.
func OfNode(cert *x509.Certificate) bool { return handshake.OfNode(cert) }

// Verify checks a peer's chain, taking all but its first certificate for intermediates.
func Verify(chain []*x509.Certificate, options x509.VerifyOptions) error {
	return handshake.Verify(chain, options)
}
