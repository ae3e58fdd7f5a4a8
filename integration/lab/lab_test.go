//go:build linux

package lab_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.NodeTools) }

// echoHost adds a host that sends back what arrives at port 7.
func echoHost(t *testing.T, l *lab.Lab, name string) *lab.Host {
	h := l.Host(t, name)
	listener := h.Listen(t, "[::]:7")
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return h
}

func dial(from *lab.Host, ip netip.Addr, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	conn, err := from.DialContext(ctx, "tcp", netip.AddrPortFrom(ip, 7).String())
	if err != nil {
		return err
	}
	return conn.Close()
}

func wantReach(t *testing.T, from, to *lab.Host) {
	t.Helper()
	if err := errors.Join(dial(from, to.IP, lab.WaitLimit), dial(from, to.IP6, lab.WaitLimit)); err != nil {
		t.Fatalf("%s to %s: %v", from.Name, to.Name, err)
	}
}

func wantSilence(t *testing.T, from *lab.Host, ips ...netip.Addr) {
	t.Helper()
	for _, ip := range ips {
		if err := dial(from, ip, 300*time.Millisecond); !os.IsTimeout(err) {
			t.Fatalf("%s to %s: got %v, want a time-out", from.Name, ip, err)
		}
	}
}

func TestNetworkHasNoWayOut(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a, b := l.Host(t, "a"), echoHost(t, l, "b")
	wantReach(t, a, b)
	if links, err := net.Interfaces(); err != nil || len(links) == 0 || upLinks(links) != "lo" {
		t.Fatalf("the test process has the links %v (%v), want loopback alone", links, err)
	}

	pod := netip.MustParseAddr("10.42.11.2")
	b.AddAddress(t, pod.String())
	if err := dial(a, pod, lab.WaitLimit); !errors.Is(err, syscall.ENETUNREACH) {
		t.Fatalf("dial without a route: %v", err)
	}
	wantSilence(t, a, lab.Blackhole)
	a.AddRoute(t, b.PodCIDR(), b)
	if err := dial(a, pod, lab.WaitLimit); err != nil {
		t.Fatalf("dial with a route: %v", err)
	}
}

func upLinks(links []net.Interface) string {
	var names []string
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 {
			names = append(names, link.Name)
		}
	}
	return strings.Join(names, ",")
}

func TestFaultsDropOnlyWhatTheyName(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a, b, c := echoHost(t, l, "a"), echoHost(t, l, "b"), echoHost(t, l, "c")

	heal := b.CutOff(t, a)
	wantSilence(t, a, b.IP, b.IP6)
	wantReach(t, b, a)
	wantReach(t, c, b)
	heal()
	wantReach(t, a, b)

	heal = a.Partition(t, b)
	wantSilence(t, a, b.IP, b.IP6)
	wantSilence(t, b, a.IP)
	wantReach(t, a, c)
	heal()

	heal = a.Isolate(t)
	wantSilence(t, a, b.IP, c.IP)
	wantReach(t, b, c)
	heal()
	wantReach(t, a, b)

	c.CutOff(t)
	c.Reboot(t)
	wantSilence(t, a, c.IP)
	wantReach(t, c, a)
}

func TestDelayedLinkCarriesBytesWhole(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a, b := l.Host(t, "a"), echoHost(t, l, "b")
	const roundTrip = 50 * time.Millisecond
	b.Delay(t, roundTrip)
	wantReach(t, a, b)

	start := time.Now()
	conn, err := a.DialContext(t.Context(), "tcp", b.Address(7))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if took := time.Since(start); took < roundTrip {
		t.Errorf("a handshake took %v, less than the delay", took)
	}
	sent, got := make([]byte, 8<<20), make([]byte, 8<<20)
	_, _ = rand.Read(sent)
	go func() { _, _ = conn.Write(sent) }()
	if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(sent, got) {
		t.Fatalf("the echo differs (%v)", err)
	}
}

func TestRebootEndsProcessesAndKeepsFiles(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a, b := l.Host(t, "a"), l.Host(t, "b")
	a.WriteFile(t, "/var/lib/lab-probe", "kept")
	a.WriteFile(t, "/run/lab-probe", "lost")
	b.Run(t, "cat", "/var/lib/lab-probe").Fails(t, "No such file")
	p := a.Start(t, "sh", "-c", "echo on $(uname -n); sleep 1000")
	p.WaitLog(t, "on a")

	before := a.IP
	a.Renumber(t)
	if code := p.Wait(t); code != -1 {
		t.Errorf("exit status %d, want death by signal", code)
	}
	if got := a.Run(t, "cat", "/var/lib/lab-probe").OK(t); got != "kept" {
		t.Errorf("read %q", got)
	}
	a.Run(t, "cat", "/run/lab-probe").Fails(t, "No such file")
	a.Serve(t, ":80", http.NotFoundHandler())
	if _, err := b.Get("http://" + a.Address(80)); a.IP == before || err == nil || !strings.Contains(err.Error(), "404") {
		t.Errorf("at %s, before at %s: %v", a.IP, before, err)
	}
}

func TestRestartBeginsANewLog(t *testing.T) {
	t.Parallel()
	p := lab.New(t).Host(t, "a").Start(t, "sh", "-c", `trap 'echo hung up' HUP; trap 'exit 3' TERM; echo "given $*."; while :; do sleep 0.05; done`, "sh", "one")
	p.WaitLog(t, "given one.")
	later := p.Log().FromNow()
	p.Signal(t, syscall.SIGHUP)
	later.Wait(t, "hung up")
	if lines := later.Lines("given"); len(lines) > 0 {
		t.Errorf("FromNow kept %q", lines)
	}
	p.Restart(t, "two")
	p.WaitLog(t, "given one two.")
	if lines := p.Log().Lines("hung up"); len(lines) > 0 {
		t.Errorf("the new log has %q", lines)
	}
	if code := p.Stop(t); code != 3 {
		t.Errorf("exit status %d, want 3", code)
	}
}

func TestHostsResolveOnlyTheLabsNames(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	a := l.Host(t, "a")
	l.Resolve(t, "outside.example", l.Hub.IP)
	if got := a.Run(t, "getent", "ahostsv4", "outside.example").OK(t); !strings.HasPrefix(got, l.Hub.IP.String()) {
		t.Errorf("resolved to %q", got)
	}
	a.Run(t, "getent", "ahostsv4", "other.example").Fails(t)
}

func TestNodeHostRunsContainersAndSparesTheMachine(t *testing.T) {
	t.Parallel()
	h := lab.New(t).NodeHost(t, "node")
	h.Run(t, "sh", "-c", ": >> /proc/sys/vm/swappiness").Fails(t, "Read-only")
	h.Run(t, "iptables", "-t", "nat", "-A", "POSTROUTING", "-m", "comment", "--comment", "probe", "-j", "MASQUERADE").OK(t)
	for range 2 {
		h.Start(t, "containerd").WaitLog(t, "successfully booted")
		h.Run(t, "sh", "-ec", `for image in "$0"/agent/images/*; do ctr images import "$image"; done`, h.DataDir).OK(t)
		if got := h.Run(t, "ctr", "run", "--rm", "registry.k8s.io/coredns/coredns:v1.12.1", "dns", "/coredns", "-version").OK(t); !strings.Contains(got, "CoreDNS") {
			t.Errorf("the container printed %q", got)
		}
		h.Reboot(t)
	}
}
