//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// uplink is each host's link to the lab. On the hub it is the bridge itself.
const uplink = "eth0"

func addresses(number byte) (v4, v6 netip.Addr) {
	return netip.AddrFrom4([4]byte{192, 0, 2, number}), netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", number))
}

func (h *Host) mac() net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0, h.id} }

// port is the hub's end of the host's link.
func (h *Host) port() string { return fmt.Sprintf("port%d", h.id) }

func (h *Host) connect() error {
	if h.id == hubNumber {
		return h.InNetwork(h.configureHub)
	}
	namespace, err := os.Open(h.proc("ns/net"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	gateway, bridge, v4, v6 := h.attachment()
	err = gateway.InNetwork(func() error {
		veth := netlink.NewVeth(linkAttrs(h.port()))
		veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = uplink, h.mac(), netlink.NsFd(namespace.Fd())
		return errors.Join(netlink.LinkAdd(veth), addPortTo(bridge, h.port()))
	})
	if err != nil {
		return err
	}
	err = h.InNetwork(func() error {
		return errors.Join(h.configureUplink(),
			netlink.RouteAdd(&netlink.Route{Gw: v4.AsSlice()}),
			netlink.RouteAdd(&netlink.Route{Gw: v6.AsSlice()}))
	})
	return errors.Join(err, h.applyFilters())
}

// disconnect removes the link now; the kernel would take its time, and a reboot needs the name.
func (h *Host) disconnect() {
	gateway, _, _, _ := h.attachment()
	_ = gateway.InNetwork(func() error { return onLink(h.port(), netlink.LinkDel) }) // the hub has none
}

func (h *Host) configureHub() error {
	bridge := &netlink.Bridge{LinkAttrs: linkAttrs(uplink), MulticastSnooping: new(false)}
	bridge.HardwareAddr = h.mac()
	return errors.Join(netlink.LinkAdd(bridge), h.configureUplink(),
		// Only a router answers "unreachable". Having no other link, this one can forward nothing.
		writeFile("/proc/sys/net/ipv4/ip_forward", "1"),
		writeFile("/proc/sys/net/ipv6/conf/all/forwarding", "1"),
		// A port that is off the bridge, for a delay, must not answer for the hub.
		writeFile("/proc/sys/net/ipv4/conf/all/arp_ignore", "1"),
		netlink.RouteAdd(&netlink.Route{Dst: ipNet(Blackhole, 32), Type: unix.RTN_BLACKHOLE}))
}

func (h *Host) configureUplink() error {
	return errors.Join(
		// Until duplicate detection is over, a second or two, IPv6 would not work.
		writeFile("/proc/sys/net/ipv6/conf/"+uplink+"/accept_dad", "0"),
		setUp("lo"), setUp(uplink), addAddress(uplink, h.IP, 24), addAddress(uplink, h.IP6, 64))
}

func linkAttrs(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

func onLink(name string, work func(netlink.Link) error) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = work(link)
	}
	if err != nil {
		return fmt.Errorf("link %s: %w", name, err)
	}
	return nil
}

func setUp(name string) error { return onLink(name, netlink.LinkSetUp) }

// addPort puts one of the hub's links on the bridge.
func addPort(name string) error { return addPortTo(uplink, name) }

func addPortTo(bridgeName, name string) error {
	return onLink(bridgeName, func(bridge netlink.Link) error {
		return onLink(name, func(port netlink.Link) error {
			return errors.Join(netlink.LinkSetMaster(port, bridge), netlink.LinkSetUp(port))
		})
	})
}

func addAddress(name string, ip netip.Addr, bits int) error {
	return onLink(name, func(link netlink.Link) error {
		return netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(ip, bits), Flags: unix.IFA_F_NODAD})
	})
}

func ipNet(ip netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(bits, ip.BitLen())}
}

func parseAddr(t T, ip string) netip.Addr {
	t.Helper()
	addr, err := netip.ParseAddr(ip)
	must(t, "reading an address", err)
	return addr
}

// AddAddress gives the host another address. Outside the lab's own network no other host has a route to it.
func (h *Host) AddAddress(t T, ip string) {
	t.Helper()
	addr := parseAddr(t, ip)
	must(t, "adding "+ip+" to "+h.Name, h.InNetwork(func() error { return addAddress("lo", addr, addr.BitLen()) }))
}

// AddRoute lets the host reach a network, such as a pod CIDR, through another host.
func (h *Host) AddRoute(t T, cidr string, via *Host) {
	t.Helper()
	_, network, err := net.ParseCIDR(cidr)
	must(t, "reading a network", err)
	gateway := via.IP
	if network.IP.To4() == nil {
		gateway = via.IP6
	}
	must(t, "adding a route to "+h.Name, h.InNetwork(func() error {
		return netlink.RouteReplace(&netlink.Route{Dst: network, Gw: gateway.AsSlice()})
	}))
}

// Address joins the host's IPv4 address and a port.
func (h *Host) Address(port uint16) string { return netip.AddrPortFrom(h.IP, port).String() }

// DialContext dials from the host. Give it an IP address: names are not looked up there.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.InNetwork(func() error {
		// Racing two addresses would move the dial to other goroutines, outside the host.
		conn, err = (&net.Dialer{FallbackDelay: -1}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// HTTPClient returns a client that dials from the host, anew for each request.
func (h *Host) HTTPClient() *http.Client {
	return &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
}

// Get fetches a URL from the host. Any status but 200 is an error.
func (h *Host) Get(url string) (string, error) {
	response, err := h.HTTPClient().Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}

// Listen opens a TCP port on the host, until it is closed or the host is powered off.
func (h *Host) Listen(t T, address string) (listener net.Listener) {
	t.Helper()
	must(t, "listening on "+h.Name, h.InNetwork(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	h.closeAtPowerOff(listener)
	return listener
}

// Serve answers HTTP on the host, until the result is closed or the host is powered off.
func (h *Host) Serve(t T, address string, handler http.Handler) io.Closer {
	t.Helper()
	listener := h.Listen(t, address)
	server := &http.Server{Handler: handler, ReadHeaderTimeout: WaitLimit}
	h.closeAtPowerOff(server)
	go func() { _ = server.Serve(listener) }() // always an error, at Close too
	return server
}

func (h *Host) closeAtPowerOff(socket io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets = append(h.sockets, socket)
}

// Relay copies between each connection that arrives and one that dial makes, until the listener is closed.
func Relay(listener net.Listener, dial func() (net.Conn, error)) {
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			far, err := dial()
			if err != nil {
				return
			}
			defer far.Close()
			sent := make(chan struct{})
			go func() { forward(far, near); close(sent) }()
			forward(near, far)
			<-sent
		}()
	}
}

func forward(to, from net.Conn) {
	_, err := io.Copy(to, from)
	if half, ok := to.(interface{ CloseWrite() error }); ok && err == nil && half.CloseWrite() == nil {
		return
	}
	_, _ = to.Close(), from.Close()
}
