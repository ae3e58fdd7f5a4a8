//go:build linux

package main

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"path/filepath"
	"strings"
	"time"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// The order of the contenders, everywhere.
const (
	postern = iota
	konnectivity
	remotedialer
	contenders
)

var names = [contenders]string{"Postern", "Konnectivity", "remotedialer"}

// field is three tunnels between the same two hosts, to the same target.
type field struct {
	center, edge *lab.Host
	server       *lab.Server
	routes       [contenders]traffic.Route
	agents       [contenders]*lab.Process
}

// startServer starts a server whose other children cannot disturb a measurement.
func startServer(t lab.T, h *lab.Host, args ...string) *lab.Server {
	return h.StartServer(t, append(args, "--debug=false", "--egress-selector-mode=pod",
		"--disable-agent", "--disable-scheduler", "--disable-controller-manager")...)
}

func newField(t lab.T) *field {
	l := lab.New(t)
	f := &field{center: l.Host(t, "center"), edge: l.Host(t, "edge")}
	center, edge := f.center, f.edge
	f.server = startServer(t, center)
	f.server.StandInNode(t, edge)
	target := net.JoinHostPort(f.server.CreatePod(t, edge, "target").Status.PodIP, "7000")
	edge.Start(t, targetProgram.Path(t), target)

	f.routes[postern].Socket = f.server.EgressSocket()
	f.agents[postern] = edge.StartAgent(t, f.server, "--disable-kubelet", "--debug=false").Process

	cert, key := writeCertificate(t, center)
	socket := filepath.Join(center.Dir, "konnectivity.sock")
	center.Start(t, konnectivityServer.Path(t), "--mode=http-connect", "--uds-name="+socket, "--server-port=0", "--agent-port=8091",
		"--cluster-cert="+cert, "--cluster-key="+key, "--cluster-ca-cert="+cert)
	f.routes[konnectivity].Socket = socket
	f.agents[konnectivity] = edge.Start(t, konnectivityAgent.Path(t), "--proxy-server-host="+center.IP.String(), "--proxy-server-port=8091",
		"--agent-cert="+cert, "--agent-key="+key, "--ca-cert="+cert)

	socket = filepath.Join(center.Dir, "remotedialer.sock")
	center.Start(t, remotedialerPeer.Path(t), "server", center.Dir, center.Address(9000), socket)
	f.routes[remotedialer].Socket = socket
	f.agents[remotedialer] = edge.Start(t, remotedialerPeer.Path(t), "agent", center.Dir, center.Address(9000))

	for i := range f.routes {
		f.routes[i].Target = target
		lab.Eventually(t, names[i]+"'s tunnel", f.routes[i].Try)
	}
	return f
}

// writeCertificate makes one P-256 certificate that is the peers' authority, server and client.
func writeCertificate(t lab.T, h *lab.Host) (certFile, keyFile string) {
	key, keyPEM, err := pki.NewKey()
	must(t, err)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{h.IP.AsSlice()},
		IsCA: true, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	var certPEM strings.Builder
	must(t, pem.Encode(&certPEM, &pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return h.WriteFile(t, "tls.crt", certPEM.String()), h.WriteFile(t, "tls.key", string(keyPEM))
}
