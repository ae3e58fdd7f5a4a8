package kubeapi

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/host/version"
)

// Configured reads what the key kubeconfig names.
func Configured(cfg *config.Config) (access *rest.Config, err error) {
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
