//go:build linux

package lab

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Link describes a host's way to all the others. The zero Link has no faults.
type Link struct {
	RoundTrip time.Duration
	// Uplink is the most that the host can send, in bits a second. Up to Queue bytes wait for it, and more are dropped.
	Uplink, Queue int
	// Loss is the share of frames that are dropped, each way.
	Loss float64
}

// Shape gives the host that link, until it or Delay is called again or the host reboots.
// What is in the queue already leaves at the old rate.
func (h *Host) Shape(t T, link Link) {
	t.Helper()
	// Else the queue would take, and lose, up to 64 KiB as one frame.
	must(t, "shaping the link of "+h.Name, h.InNetwork(func() error {
		return onLink(uplink, func(l netlink.Link) error { return netlink.LinkSetGSOMaxSegs(l, 1) })
	}))
	h.delayLine(t).link.Store(&link)
}

// bottleneck is a link's queue. It keeps its own time, so a late wake-up costs no bandwidth.
type bottleneck struct {
	bytes  int
	frames []queuedFrame
}

type queuedFrame struct {
	size int
	left time.Time
}

// pass returns when a frame has left the queue, or false if it is lost.
func (b *bottleneck) pass(link *Link, size int, now time.Time) (time.Time, bool) {
	for len(b.frames) > 0 && !b.frames[0].left.After(now) {
		b.bytes, b.frames = b.bytes-b.frames[0].size, b.frames[1:]
	}
	if link.Uplink == 0 {
		return now, rand.Float64() >= link.Loss
	}
	if b.bytes+size > link.Queue {
		return now, false
	}
	if len(b.frames) > 0 {
		now = b.frames[len(b.frames)-1].left
	}
	left := now.Add(time.Duration(size) * 8 * time.Second / time.Duration(link.Uplink))
	b.bytes, b.frames = b.bytes+size, append(b.frames, queuedFrame{size, left})
	return left, rand.Float64() >= link.Loss
}

// UseCongestionControl has the host's new TCP connections to another use that algorithm, such as "cubic".
func (h *Host) UseCongestionControl(t T, name string, to *Host) {
	t.Helper()
	must(t, "choosing "+name+" on "+h.Name, h.InNetwork(func() error {
		return onLink(uplink, func(l netlink.Link) error {
			return netlink.RouteReplace(&netlink.Route{Dst: ipNet(to.IP, 32), LinkIndex: l.Attrs().Index, Scope: netlink.SCOPE_LINK, Congctl: name})
		})
	}))
}

// TranslateTo makes the host's IPv4 connections seem to come from a free address of the lab's network.
// A second call is a NAT that has a new address and has forgotten its connections.
func (h *Host) TranslateTo(t T, ip string) {
	t.Helper()
	addr := parseAddr(t, ip)
	must(t, "translating "+h.Name+" to "+ip, h.InNetwork(func() error {
		batch, err := nftables.New()
		if err != nil {
			return err
		}
		table := batch.AddTable(&nftables.Table{Name: "lab-translation", Family: nftables.TableFamilyIPv4})
		chain := batch.AddChain(&nftables.Chain{
			Name: "out", Table: table, Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		})
		batch.FlushChain(chain)
		batch.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte(uplink + "\x00")},
			&expr.Immediate{Register: 1, Data: addr.AsSlice()},
			&expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
		}})
		return errors.Join(h.replaceSecondAddress(addr), batch.Flush(), netlink.ConntrackTableFlush(netlink.ConntrackTable))
	}))
}

func (h *Host) replaceSecondAddress(addr netip.Addr) error {
	return onLink(uplink, func(l netlink.Link) error {
		all, err := netlink.AddrList(l, netlink.FAMILY_V4)
		for _, old := range all {
			if old.Flags&unix.IFA_F_SECONDARY != 0 {
				err = errors.Join(err, netlink.AddrDel(l, &old))
			}
		}
		return errors.Join(err, addAddress(uplink, addr, 24))
	})
}
