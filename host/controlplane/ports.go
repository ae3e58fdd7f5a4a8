package controlplane

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/nodeinfo"
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Ports says where a server listens.
type Ports struct {
	// Bind is the address of the public ports. Invalid means every address.
	Bind netip.Addr
	// Advertised is the address at which nodes and pods reach them.
	Advertised      netip.Addr
	API, Supervisor uint16
	// AdvertisedAPI is the port at which nodes and pods reach API. Zero means the same.
	AdvertisedAPI uint16
	// Inner is where the API server itself listens if the two share a port, and else invalid.
	Inner netip.AddrPort
}

// NewPorts chooses the ports, and fails if the API server's is taken.
func NewPorts(cfg *config.Config, node nodeinfo.Description) (Ports, error) {
	p := Ports{API: uint16(cfg.HTTPSListenPort), Supervisor: uint16(cfg.SupervisorPort), AdvertisedAPI: uint16(cfg.AdvertisePort)}
	if !cfg.BindAddress.IsUnspecified() {
		p.Bind = cfg.BindAddress
	}
	p.Advertised = cmp.Or(cfg.AdvertiseAddress, ofFamily(node.ExternalIPs, cfg), p.Bind, ofFamily(node.InternalIPs, cfg), loopback)
	if err := checkFree(p.Listen(p.API), "set another https-listen-port"); err != nil || p.API != p.Supervisor {
		return p, err
	}
	if text := cmdline.Parse(cfg.KubeAPIServerArg).Value("secure-port"); text != "" {
		port, _ := strconv.ParseUint(text, 10, 16) // the configuration has checked it
		p.Inner = netip.AddrPortFrom(loopback, uint16(port))
		return p, checkFree(p.Inner.String(), "give kube-apiserver-arg another secure-port")
	}
	// Below the ranges of NodePorts and of outgoing connections, and apart for each public port.
	first := 20000 + p.API%9000
	var err error
	for port := first; port < first+100; port++ {
		p.Inner = netip.AddrPortFrom(loopback, port)
		if err = checkFree(p.Inner.String(), "set supervisor-port"); err == nil && port != p.API {
			break
		}
	}
	return p, err
}

// ofFamily prefers the family of the first service CIDR, which the kubernetes Service has.
func ofFamily(ips []netip.Addr, cfg *config.Config) netip.Addr {
	if len(ips) == 0 {
		return netip.Addr{}
	}
	return ips[max(0, slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Is4() == cfg.ServiceCIDR[0].Addr().Is4() }))]
}

// Listen returns the address that a public port listens on.
func (p Ports) Listen(port uint16) string {
	if !p.Bind.IsValid() {
		return ":" + strconv.Itoa(int(port))
	}
	return p.Local(port).String()
}

// Local returns the address at which this machine reaches a public port.
func (p Ports) Local(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(cmp.Or(p.Bind, loopback), port)
}

// Public returns the address at which nodes and pods reach a public port.
func (p Ports) Public(port uint16) netip.AddrPort {
	if port == p.API {
		port = cmp.Or(p.AdvertisedAPI, port)
	}
	return netip.AddrPortFrom(p.Advertised, port)
}

// Direct returns the shortest way to the API server from this machine.
func (p Ports) Direct() netip.AddrPort { return cmp.Or(p.Inner, p.Local(p.API)) }

func checkFree(address, advice string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; stop what uses that port, or %s", err, advice)
	}
	return listener.Close()
}
