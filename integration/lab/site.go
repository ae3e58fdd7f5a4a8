//go:build linux

package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync/atomic"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A NAT is how a site's router treats UDP. Each kind lets TCP out, and nothing in but answers.
type NAT int

// The kinds of router.
const (
	// PortPreserving keeps a packet's source port if it is free, as most routers do. Holes can be punched in it.
	PortPreserving NAT = iota
	// RandomPort takes a new port for each destination.
	RandomPort
	// NoUDP drops all UDP between the site and the outside.
	NoUDP
)

const (
	lanBridge = "lan0"
	// firstSiteNumber ends the address of each site's first host.
	firstSiteNumber = 10
)

// A Site is a LAN behind a NAT router, such as a shop. Every site has the same addresses:
// 192.168.1.0/24, and fd00:1::/64, which does not lead outside.
type Site struct {
	// Router is a host of the lab, and its IP is the site's outside address.
	// Partition, Isolate and Delay on it act on the site's uplink.
	Router *Host

	next byte
}

func siteAddresses(number byte) (v4, v6 netip.Addr) {
	return netip.AddrFrom4([4]byte{192, 168, 1, number}), netip.AddrFrom16([16]byte{0xfd, 0, 0, 1, 15: number/10<<4 | number%10})
}

// Site adds a site with no hosts.
func (l *Lab) Site(t T, name string, nat NAT) *Site {
	t.Helper()
	s := &Site{Router: l.Host(t, name+"-router"), next: firstSiteNumber}
	v4, v6 := siteAddresses(1)
	must(t, "making site "+name, s.Router.InNetwork(func() error {
		bridge := &netlink.Bridge{LinkAttrs: linkAttrs(lanBridge), MulticastSnooping: new(false)}
		bridge.HardwareAddr = []byte{2, 0, 0, 0, 1, s.Router.id}
		return errors.Join(netlink.LinkAdd(bridge), setUp(lanBridge), addAddress(lanBridge, v4, 24), addAddress(lanBridge, v6, 64),
			writeFile("/proc/sys/net/ipv4/ip_forward", "1"))
	}))
	s.SetNAT(t, nat)
	return s
}

// Host adds a host to the site. The first has the address 192.168.1.10, the next 192.168.1.11.
func (s *Site) Host(t T, name string) *Host {
	t.Helper()
	h := s.newHost(name)
	h.boot(t)
	return h
}

// NodeHost is [Lab.NodeHost] in the site.
func (s *Site) NodeHost(t T, name string) *Host {
	t.Helper()
	return s.newHost(name).bootForPods(t)
}

func (s *Site) newHost(name string) *Host {
	h := s.Router.lab.newHost(name, s.Router.lab.nextNumber())
	h.site = s
	h.IP, h.IP6 = siteAddresses(s.next)
	s.next++
	return h
}

// attachment returns the host that holds the other end of h's link, the bridge there, and h's gateways.
func (h *Host) attachment() (gateway *Host, bridge string, v4, v6 netip.Addr) {
	if h.site == nil {
		return h.lab.Hub, uplink, h.lab.Hub.IP, h.lab.Hub.IP6
	}
	v4, v6 = siteAddresses(1)
	return h.site.Router, lanBridge, v4, v6
}

// SetNAT changes the kind of router. Flows that it has translated keep their ports.
func (s *Site) SetNAT(t T, nat NAT) {
	t.Helper()
	equals := func(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }
	outside := func(key expr.MetaKey, rest ...expr.Any) []expr.Any {
		return append([]expr.Any{&expr.Meta{Key: key, Register: 1}, equals([]byte(uplink + "\x00")...)}, rest...)
	}
	drop := &expr.Verdict{Kind: expr.VerdictDrop}
	// Dropped, not refused: the router would otherwise remember the flow, and give the port away.
	unasked := outside(expr.MetaKeyIIFNAME, &expr.Ct{Key: expr.CtKeySTATE, Register: 1}, equals(binary.NativeEndian.AppendUint32(nil, expr.CtStateBitNEW)...), drop)
	forward := [][]expr.Any{unasked}
	if nat == NoUDP {
		for _, key := range []expr.MetaKey{expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME} {
			forward = append(forward, outside(key, &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, equals(unix.IPPROTO_UDP), drop))
		}
	}
	must(t, "setting up "+s.Router.Name, s.Router.InNetwork(func() error {
		batch := &nftables.Conn{}
		table := batch.AddTable(&nftables.Table{Name: "router", Family: nftables.TableFamilyIPv4})
		fill := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority, rules ...[]expr.Any) {
			chain := batch.AddChain(&nftables.Chain{Name: name, Table: table, Type: kind, Hooknum: hook, Priority: priority})
			batch.FlushChain(chain)
			for _, rule := range rules {
				batch.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
			}
		}
		fill("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter, unasked)
		fill("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter, forward...)
		fill("nat", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource,
			outside(expr.MetaKeyOIFNAME, &expr.Masq{FullyRandom: nat == RandomPort}))
		return batch.Flush()
	}))
}

// A Capture counts the packets on one link.
type Capture struct {
	// Bytes is the size of all packets, and Matches the number that held the text.
	Bytes, Matches atomic.Int64
}

// Capture watches one of the host's links, such as eth0, for a text, until the host is powered off.
func (h *Host) Capture(t T, link, text string) *Capture {
	t.Helper()
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	var socket *os.File
	must(t, "capturing on "+h.Name, h.InNetwork(func() error {
		return onLink(link, func(link netlink.Link) error {
			fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			socket = os.NewFile(uintptr(fd), "capture")
			h.closeAtPowerOff(socket)
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20) // needs root
			return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link.Attrs().Index})
		})
	}))
	c := &Capture{}
	go func() {
		for packet := make([]byte, 1<<17); ; {
			size, err := socket.Read(packet)
			if err != nil {
				return
			}
			if bytes.Contains(packet[:size], []byte(text)) {
				c.Matches.Add(1)
			}
			c.Bytes.Add(int64(size))
		}
	}()
	return c
}
