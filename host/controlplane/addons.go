package controlplane

import (
	"strconv"

	"go.uber.org/fx"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/metricsapi"
)

// addonAccess provides what the manifests and the metrics API need of the API server.
var addonAccess = fx.Provide(dynamicClient, describeAPIServer)

// dynamicClient shares the typed client's connection and credentials.
func dynamicClient(c *ControlPlane) (*dynamic.DynamicClient, error) {
	shared := c.client.CoreV1().RESTClient().(*rest.RESTClient).Client
	return dynamic.NewForConfigAndClient(&rest.Config{Host: "https://" + c.ports.Direct().String(), QPS: 200, Burst: 400, WarningHandler: rest.NoWarnings{}}, shared)
}

func describeAPIServer(c *ControlPlane) metricsapi.APIServer {
	ours := c.apiServerDefaults(datastore.Access{})
	flags := cmdline.Merge(ours, c.cfg.KubeAPIServerArg)
	described := metricsapi.APIServer{
		ProxyCertFile:   flags.Value("proxy-client-cert-file"),
		KubeletCertFile: flags.Value("kubelet-client-certificate"), KubeletKeyFile: flags.Value("kubelet-client-key"),
	}
	const selector = "egress-selector-config-file"
	described.OwnEgress = flags.Value(selector) != ours[selector] && c.cfg.EgressSelectorMode == config.ModeDisabled
	described.DialsEndpoints, _ = strconv.ParseBool(flags.Value("enable-aggregator-routing"))
	if file := flags.Value("kubelet-certificate-authority"); file != "" {
		described.KubeletCAFiles = []string{ours["kubelet-certificate-authority"], file}
	}
	return described
}
