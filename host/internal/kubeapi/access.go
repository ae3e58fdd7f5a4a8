// Package kubeapi reaches the API server without client-go's clientset, whose
// scheme would double the size of the tunnel-only agent.
package kubeapi

import (
	"fmt"
	"io/fs"
	"net/http"
	"net/url"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/version"
)

// Access is an API server's host and port, and the files that admit a client to it.
type Access struct {
	Address                   string
	CAFile, CertFile, KeyFile string
}

// Write stores a kubeconfig that names the files, so that its reader follows their renewal.
func (a Access) Write(path string) error { return write(path, a.config(), 0o600) }

// WriteEmbedded stores a kubeconfig that holds the credentials themselves.
func (a Access) WriteEmbedded(path string, mode fs.FileMode) error {
	config := a.config()
	if err := clientcmdapi.FlattenConfig(config); err != nil {
		return err
	}
	return write(path, config, mode)
}

func (a Access) config() *clientcmdapi.Config {
	const name = "default"
	config := clientcmdapi.NewConfig()
	config.Clusters[name] = &clientcmdapi.Cluster{Server: "https://" + a.Address, CertificateAuthority: a.CAFile, LocationOfOrigin: a.CAFile}
	config.AuthInfos[name] = &clientcmdapi.AuthInfo{ClientCertificate: a.CertFile, ClientKey: a.KeyFile, LocationOfOrigin: a.CertFile}
	config.Contexts[name] = &clientcmdapi.Context{Cluster: name, AuthInfo: name}
	config.CurrentContext = name
	return config
}

func write(path string, config *clientcmdapi.Config, mode fs.FileMode) error {
	text, err := clientcmd.Write(*config)
	if err == nil {
		err = atomicfile.Write(path, text, mode)
	}
	if err != nil {
		return fmt.Errorf("cannot write the kubeconfig %s: %w", path, err)
	}
	return nil
}

// RESTConfig is for an API server on this machine.
func (a Access) RESTConfig() *rest.Config {
	return &rest.Config{
		Host:            "https://" + a.Address,
		TLSClientConfig: rest.TLSClientConfig{CAFile: a.CAFile, CertFile: a.CertFile, KeyFile: a.KeyFile},
		ContentConfig:   rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
		Proxy:           func(*http.Request) (*url.URL, error) { return nil, nil },
		UserAgent:       "postern/" + version.String(),
		// The default of five a second would take minutes to label a large cluster.
		QPS: 200, Burst: 400,
		WarningHandler: rest.NoWarnings{},
	}
}
