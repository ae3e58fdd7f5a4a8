// Package lab runs Postern on several hosts of one Linux machine, with or without root.
//
// [Main] moves the test process into namespaces that have no way out, and that
// take every process with them when it ends. There each [Lab] is a network of
// its own: a bridge, a hub that leads nowhere, and any number of [Host]s. Labs
// do not see each other, so parallel tests can use the same addresses and ports.
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
//	func TestPodIsReached(t *testing.T) {
//		l := lab.New(t)
//		server := l.Host(t, "server").StartServer(t, "--disable-agent", "--egress-selector-mode=pod")
//		edge := l.Host(t, "edge")
//		edge.CutOff(t)
//		edge.StartAgent(t, server, "--disable-kubelet").WaitReady(t)
//		server.StandInNode(t, edge)
//		server.StandInPod(t, edge, "web")
//		server.WaitKubectl(t, "web", "get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/")
//	}
//
// These variables are read:
//
//	LAB_CACHE     downloads, builds and the logs of failed tests (default .cache in the checkout)
//	LAB_POSTERN   a postern to test, instead of one built from the checkout
//	KUBE_BIN_DIR  the Kubernetes programs (default bin in the checkout)
//	CI            if "true", a test fails where it would skip
package lab
