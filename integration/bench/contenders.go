//go:build linux

package main

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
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
	relay        traffic.Route // a bare TLS relay
}

// settleTime lets the API server finish starting.
const settleTime = 5 * time.Second

// startServer starts a server whose other children cannot disturb a measurement.
func startServer(t lab.T, h *lab.Host, args ...string) *lab.Server {
	return h.StartServer(t, append(args, "--debug=false", "--egress-selector-mode=pod",
		"--disable-agent", "--disable-scheduler", "--disable-controller-manager")...)
}

// newPosternField has only Postern's tunnel, from that build.
func newPosternField(t lab.T, l *lab.Lab, o options, prefix string, build *lab.Need, delay time.Duration) *field {
	f := &field{center: l.Host(t, prefix+"center"), edge: l.Host(t, prefix+"edge")}
	center, edge := f.center, f.edge
	center.Build, edge.Build = build, build
	// Or the kernel's search for a port that is not in TIME_WAIT would be most of every contender's connect.
	edge.Run(t, "sh", "-c", "echo 1000 >/proc/sys/net/ipv4/tcp_max_tw_buckets").OK(t)
	f.server = startServer(t, center)
	f.server.StandInNode(t, edge)
	target := net.JoinHostPort(f.server.CreatePod(t, edge, "target").Status.PodIP, "7000")
	edge.Start(t, "env", "TARGET="+target, "sh", "-c", cmp.Or(o.target, `exec "$0" "$TARGET"`), targetProgram.Path(t))

	if delay > 0 {
		edge.Delay(t, delay)
	}
	f.routes[postern] = traffic.Route{Socket: f.server.EgressSocket(), Target: target}
	// With CAP_NET_ADMIN the agent could take larger socket buffers than the machine's settings allow the others.
	f.agents[postern] = edge.Start(t, "setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin", build.Path(t), "agent",
		"--data-dir="+edge.DataDir, "--server="+f.server.URL(), "--token="+f.server.AgentToken(t), "--disable-kubelet")
	return f
}

func (f *field) powerOff() {
	f.edge.PowerOff()
	f.center.PowerOff()
}

// newField adds delay to the round trip between its hosts.
func newField(t lab.T, o options, delay time.Duration) *field {
	f := newPosternField(t, lab.New(t), o, "", lab.Postern, delay)
	others := newPeers(t, f.center, f.edge)
	f.relay = traffic.Route{Socket: filepath.Join(f.center.Dir, "relay.sock"), Target: f.routes[postern].Target}
	f.edge.Start(t, relayPeer.Path(t), "far", f.center.Dir, f.edge.Address(9100), f.relay.Target)
	f.center.Start(t, relayPeer.Path(t), "near", f.center.Dir, f.edge.Address(9100), f.relay.Socket)
	for who, port := range map[int]uint16{konnectivity: 8091, remotedialer: 9000} {
		f.routes[who].Socket, f.agents[who] = others.start(t, who, f.edge, f.center, port)
	}

	for i := range f.routes {
		f.routes[i].Target = f.routes[postern].Target
		lab.Eventually(t, names[i]+"'s tunnel", f.routes[i].Try)
	}
	lab.Eventually(t, "the bare relay", f.relay.Try)
	return f
}

// peers starts the other contenders' tunnels.
type peers struct {
	center    *lab.Host
	cert, key string
}

func newPeers(t lab.T, center *lab.Host, alsoAt ...*lab.Host) peers {
	cert, key := writeCertificate(t, center, alsoAt)
	return peers{center, cert, key}
}

// start runs a server on port and the two after it, and an agent that dials it at entry.
func (p peers) start(t lab.T, who int, edge, entry *lab.Host, port uint16) (socket string, agent *lab.Process) {
	socket = filepath.Join(p.center.Dir, fmt.Sprint(port, ".sock"))
	if who == remotedialer {
		p.center.Start(t, remotedialerPeer.Path(t), "server", p.center.Dir, p.center.Address(port), socket)
		return socket, edge.Start(t, remotedialerPeer.Path(t), "agent", p.center.Dir, entry.Address(port))
	}
	p.center.Start(t, konnectivityServer.Path(t), "--mode=http-connect", "--uds-name="+socket, "--server-port=0",
		fmt.Sprint("--agent-port=", port), fmt.Sprint("--health-port=", port+1), fmt.Sprint("--admin-port=", port+2),
		"--cluster-cert="+p.cert, "--cluster-key="+p.key, "--cluster-ca-cert="+p.cert)
	return socket, edge.Start(t, konnectivityAgent.Path(t), "--proxy-server-host="+entry.IP.String(), fmt.Sprint("--proxy-server-port=", port),
		"--agent-cert="+p.cert, "--agent-key="+p.key, "--ca-cert="+p.cert)
}

// writeCertificate makes one P-256 certificate that is the peers' authority, server and client, and the webhook's.
func writeCertificate(t lab.T, h *lab.Host, alsoAt []*lab.Host) (certFile, keyFile string) {
	key, keyPEM, err := pki.NewKey()
	must(t, err)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{h.IP.AsSlice()},
		DNSNames: []string{"hook.default.svc"}, IsCA: true, BasicConstraintsValid: true,
	}
	for _, other := range alsoAt {
		template.IPAddresses = append(template.IPAddresses, other.IP.AsSlice())
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	var certPEM strings.Builder
	must(t, pem.Encode(&certPEM, &pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return h.WriteFile(t, "tls.crt", certPEM.String()), h.WriteFile(t, "tls.key", string(keyPEM))
}
