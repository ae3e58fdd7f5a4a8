//go:build linux

package sites_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/integration/lab"
)

// revoked makes every client of the API reconnect, so no other check may run beside it.
func (f fleet) revoked(t *testing.T, office *lab.Host) {
	shop, thief := f.NodeHost(t, "robbed"), f.NodeHost(t, "thief")
	f.join(t, shop).Stop(t)
	thief.Run(t, "sh", "-c", `mkdir -p "$1" && cd "$0" && cp *.crt *.key cluster.json node-password "$1"`,
		filepath.Join(shop.DataDir, "agent"), filepath.Join(thief.DataDir, "agent")).OK(t)
	shop.PowerOff()
	thief.StartAgent(t, f.server, "--node-name="+shop.Name, "--container-runtime-endpoint=/run/none.sock").WaitReady(t)
	waitPath(t, thief, office, podnet.Direct)
	connect(t, thief, office)()

	// From here on the thief hears nothing from the server, and so keeps its list of peers.
	thief.Run(t, "iptables", "-I", "INPUT", "-s", f.server.Host.IP.String(), "-j", "DROP").OK(t)
	waitPath(t, thief, office, podnet.Direct)
	began := time.Now()
	f.server.Host.Postern(t, "node", "revoke", shop.Name).OK(t)
	lab.Eventually(t, "the office to drop the node", func() error {
		if output := office.Postern(t, "ping", shop.Name, "--count=1").Output(); !strings.Contains(output, "no node") {
			return errors.New(output)
		}
		return nil
	})
	t.Logf("A peer dropped the WireGuard key %s after the revocation began; the aim is 10s", time.Since(began).Round(time.Millisecond))

	const text = "sent with a revoked key"
	left, arrived := thief.Capture(t, podnet.WireGuardName, text), office.Capture(t, podnet.WireGuardName, text)
	lab.Eventually(t, "a packet to leave the thief", func() error {
		conn, err := thief.DialContext(t.Context(), "udp", podIP(office).String()+":9")
		if err != nil {
			return err
		}
		defer conn.Close()
		if _, err = conn.Write([]byte(text)); err == nil && left.Matches.Load() == 0 {
			err = errors.New("none has")
		}
		return err
	})
	thief.Postern(t, "ping", office.Name, "--count=1").Fails(t, office.Name)
	if arrived.Matches.Load() > 0 {
		t.Error("a packet of the revoked node arrived")
	}
}
