// Package attach holds what the two ends share when Postern serves a cluster
// that it does not run. The packages below it are the parts of each end.
package attach

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/fx"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/host/version"
)

// UnknownServer, as an ID in a list of servers, says that the list may lack some.
// No agent ever finds it, so each goes on searching behind its seed.
const UnknownServer = "*"

// Module provides the *rest.Config and the kubernetes.Interface. Neither connects.
var Module = fx.Module("attach", fx.Provide(RESTConfig, NewClient))

// RESTConfig reads what the key kubeconfig names.
func RESTConfig(cfg *config.Config) (access *rest.Config, err error) {
	if cfg.Kubeconfig == config.InCluster {
		if access, err = rest.InClusterConfig(); err != nil {
			return nil, fmt.Errorf("kubeconfig is in-cluster, which takes a pod with a service account (%w); elsewhere, name a kubeconfig file", err)
		}
	} else if access, err = readKubeconfig(cfg.Kubeconfig); err != nil {
		return nil, fmt.Errorf("kubeconfig: cannot use %s: %w; check it with: kubectl --kubeconfig FILE version", cfg.Kubeconfig, err)
	}
	access.ContentType, access.UserAgent = runtime.ContentTypeProtobuf, "postern/"+version.String()
	// After a restart of a server, every agent needs a TokenReview at once.
	access.QPS, access.Burst = 200, 400
	access.WarningHandler = rest.NoWarnings{}
	return access, nil
}

const maxKubeconfigSize = 4 << 20

// readKubeconfig never falls back on a pod's own credentials, as client-go's loader does for an empty file.
func readKubeconfig(path string) (*rest.Config, error) {
	// client-go sets no limit on the file, or on what its aliases expand to.
	text, err := textfile.Read(path, maxKubeconfigSize)
	if err == nil {
		_, err = textfile.ParseYAML(path, text)
	}
	if err != nil {
		return nil, err
	}
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err != nil {
		return nil, err
	}
	if file.CurrentContext == "" {
		return nil, errors.New("it has no current-context")
	}
	return clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
}

// NewClient returns a client of the cluster.
func NewClient(access *rest.Config) (kubernetes.Interface, error) {
	client, err := kubernetes.NewForConfig(access)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig: its credentials cannot be used: %w", err)
	}
	return client, nil
}

// OfNode reports whether Kubernetes takes the certificate for a node's.
func OfNode(cert *x509.Certificate) bool {
	return slices.Contains(cert.Subject.Organization, "system:nodes")
}

// Verify checks a peer's chain, taking all but its first certificate for intermediates.
func Verify(chain []*x509.Certificate, options x509.VerifyOptions) error {
	options.Intermediates = x509.NewCertPool()
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(options)
	return err
}
