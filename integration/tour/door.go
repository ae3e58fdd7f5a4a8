//go:build linux

package main

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/integration/lab"
)

// door leads from the user's shell into the lab, which no network reaches: a
// port on the machine's loopback is relayed to a Unix socket, which both sides see.
var door = lab.NewNeed("a port on loopback", func(scratch string) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	socket := filepath.Join(scratch, "door.sock")
	go lab.Relay(listener, func() (net.Conn, error) { return net.Dial("unix", socket) })
	return listener.Addr().String() + " " + socket, nil
})

// handOver lets the user at the cluster until Ctrl-C.
func (r *tour) handOver() {
	address, socket, _ := strings.Cut(door.Path(r.t), " ")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		r.t.Fatalf("%v", err)
	}
	defer listener.Close()
	go lab.Relay(listener, func() (net.Conn, error) { return r.server.Host.DialContext(r.t.Context(), "tcp", "127.0.0.1:6443") })

	config, err := clientcmd.LoadFromFile(r.server.Kubeconfig)
	if err != nil {
		r.t.Fatalf("%v", err)
	}
	for _, cluster := range config.Clusters {
		cluster.Server = "https://" + address
	}
	kubeconfig := filepath.Join(filepath.Dir(socket), "kubeconfig.yaml")
	if err := clientcmd.WriteToFile(*config, kubeconfig); err != nil {
		r.t.Fatalf("%v", err)
	}

	heading("The cluster is yours until Ctrl-C, which removes it. In another shell:")
	fmt.Printf(`
export KUBECONFIG=%s
export POSTERN_DATA_DIR=%s
%s get pods
%s status

A policy that you copy into plugins/ takes effect within seconds.
The server's log is %s
`, kubeconfig, r.server.Host.DataDir, lab.KubeProgram(r.t, "kubectl"), lab.Postern.Path(r.t), r.server.Log().Path())
	<-r.t.Context().Done()
}
