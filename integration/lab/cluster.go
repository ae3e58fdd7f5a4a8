//go:build linux

package lab

import (
	"fmt"
	"strings"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// A Cluster is a Kubernetes API as one host reaches it. That of a [Server] first waits until the server is ready.
type Cluster struct {
	Kubeconfig string

	host  *Host
	await func(T)
}

// Cluster reaches the API server that a kubeconfig names, from the host.
func (h *Host) Cluster(kubeconfig string) *Cluster {
	return &Cluster{Kubeconfig: kubeconfig, host: h, await: func(T) {}}
}

// RESTConfig returns a client configuration that dials from the host, without a rate limit.
func (c *Cluster) RESTConfig(t T) *rest.Config {
	t.Helper()
	c.await(t)
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	must(t, "reading the kubeconfig", err)
	config.Dial, config.QPS = c.host.DialContext, -1
	return config
}

// Client returns a new client.
func (c *Cluster) Client(t T) kubernetes.Interface {
	t.Helper()
	client, err := kubernetes.NewForConfig(c.RESTConfig(t))
	must(t, "making a client", err)
	return client
}

// KubectlArgs returns the command line of a kubectl, for [Host.Start] or [Host.RunInput].
func (c *Cluster) KubectlArgs(t T, args ...string) []string {
	t.Helper()
	c.await(t)
	return append([]string{KubeProgram(t, "kubectl"), "--kubeconfig=" + c.Kubeconfig}, args...)
}

// Kubectl runs the real kubectl on the host.
func (c *Cluster) Kubectl(t T, args ...string) Result {
	t.Helper()
	return c.host.Run(t, c.KubectlArgs(t, args...)...)
}

// WaitKubectl repeats a kubectl command until it succeeds and prints want, and returns what it printed.
func (c *Cluster) WaitKubectl(t T, want string, args ...string) (stdout string) {
	t.Helper()
	Eventually(t, "kubectl "+strings.Join(args, " "), func() error {
		result := c.Kubectl(t, args...)
		stdout = result.Stdout
		if result.Code == 0 && !strings.Contains(stdout, want) {
			return fmt.Errorf("no %q in: %s", want, stdout)
		}
		return result.Err()
	})
	return stdout
}

// Apply applies a manifest. It tries again on failure, since a new cluster's default service account comes late.
func (c *Cluster) Apply(t T, manifest string) {
	t.Helper()
	Eventually(t, "kubectl apply", func() error {
		return c.host.RunInput(t, manifest, c.KubectlArgs(t, "apply", "--validate=false", "--filename=-")...).Err()
	})
}
