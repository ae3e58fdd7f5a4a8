//go:build linux

package lab

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A filter drops some of the packets that arrive at a host. Dropping them on
// arrival leaves the sender's kernel as unaware as a real fault would.
type filter struct {
	from *Host // nil for every host
	// dialsOnly spares all but the first packet of a TCP connection.
	dialsOnly bool
}

// CutOff makes the host drop the TCP connections that the given hosts open, or
// with none given that anyone opens, as if it were behind NAT. Its own dials still work.
func (h *Host) CutOff(t T, from ...*Host) (heal func()) {
	t.Helper()
	if len(from) == 0 {
		from = []*Host{nil}
	}
	return h.drop(t, from, true)
}

// Partition silently drops all IP packets between the host and the others, both ways.
func (h *Host) Partition(t T, others ...*Host) (heal func()) {
	t.Helper()
	heals := []func(){h.drop(t, others, false)}
	for _, other := range others {
		heals = append(heals, other.drop(t, []*Host{h}, false))
	}
	return func() {
		for _, heal := range heals {
			heal()
		}
	}
}

// Isolate partitions the host from all that the lab has now. Its loopback, which the test's clients use, still works.
func (h *Host) Isolate(t T) (heal func()) {
	t.Helper()
	return h.Partition(t, slices.DeleteFunc(h.lab.allHosts(), func(other *Host) bool { return other == h })...)
}

func (h *Host) drop(t T, from []*Host, dialsOnly bool) (heal func()) {
	t.Helper()
	var added []*filter
	for _, sender := range from {
		added = append(added, &filter{from: sender, dialsOnly: dialsOnly})
	}
	h.mu.Lock()
	h.filters = append(h.filters, added...)
	h.mu.Unlock()
	must(t, "filtering on "+h.Name, h.applyFilters())
	return func() {
		h.mu.Lock()
		h.filters = slices.DeleteFunc(h.filters, func(f *filter) bool { return slices.Contains(added, f) })
		h.mu.Unlock()
		must(t, "healing "+h.Name, h.applyFilters())
	}
}

func (h *Host) applyFilters() error {
	if !exists(h.proc("ns")) {
		return nil // applied at the next boot
	}
	return h.InNetwork(func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		batch, err := nftables.New()
		if err != nil {
			return err
		}
		table := batch.AddTable(&nftables.Table{Name: "lab", Family: nftables.TableFamilyINet})
		chain := batch.AddChain(&nftables.Chain{
			Name: "faults", Table: table, Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
		})
		batch.FlushChain(chain)
		for _, f := range h.filters {
			batch.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: f.rule()})
		}
		return batch.Flush()
	})
}

func (f *filter) rule() []expr.Any {
	const (
		sourceMACOffset = 6
		tcpFlagsOffset  = 13
		syn, ack        = 0x02, 0x10
	)
	equals := func(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }
	rule := []expr.Any{&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, equals([]byte(uplink + "\x00")...)}
	if f.from != nil {
		// By hardware address, so that it covers a host's pods and survives renumbering.
		rule = append(rule,
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseLLHeader, Offset: sourceMACOffset, Len: 6}, equals(f.from.mac()...))
	}
	if f.dialsOnly {
		rule = append(rule,
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, equals(unix.IPPROTO_TCP),
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: tcpFlagsOffset, Len: 1},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn | ack}, Xor: []byte{0}}, equals(syn))
	}
	return append(rule, &expr.Verdict{Kind: expr.VerdictDrop})
}
