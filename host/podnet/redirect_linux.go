package podnet

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/host/failover"
)

const (
	servicePort = 443
	// maxAPIConnections keeps pods from using up the agent's descriptors.
	maxAPIConnections = 4096
)

// An apiRedirect sends what pods address to the kubernetes Service the way that
// the kubelet's requests go. The Service's endpoints are the servers' own addresses,
// which a node behind a proxy, or far from servers behind a balancer, cannot reach.
type apiRedirect struct {
	address netip.AddrPort
	stop    context.CancelFunc
	serving sync.WaitGroup
}

// listenForAPI listens on the node's address in the pod network, at the port that local has on loopback.
func listenForAPI(ip netip.Addr, local netip.AddrPort, log *slog.Logger) (*apiRedirect, error) {
	r := &apiRedirect{address: netip.AddrPortFrom(ip, local.Port())}
	listener, err := net.Listen("tcp", r.address.String())
	if err != nil {
		return nil, err
	}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	carrier := failover.New(failover.Options{
		Servers: func() []string { return []string{local.String()} }, ProbeEvery: time.Hour, Log: log,
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
	})
	r.serving.Go(func() { carrier.Serve(ctx, netutil.LimitListener(listener, maxAPIConnections)) })
	return r, nil
}

func redirectTable(family nftables.TableFamily) *nftables.Table {
	return &nftables.Table{Name: "postern", Family: family}
}

// ensureRule uses nftables, whose priorities put it before kube-proxy's rule in every
// mode. In iptables that would depend on which of the two programs started last.
func (r *apiRedirect) ensureRule(service netip.Addr) error {
	family, destinationAt := nftables.TableFamilyIPv6, uint32(24)
	if service.Is4() {
		family, destinationAt = nftables.TableFamilyIPv4, 16
	}
	equals := func(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }
	port := func(number uint16) []byte { return binary.BigEndian.AppendUint16(nil, number) }
	rule := []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destinationAt, Len: uint32(service.BitLen() / 8)}, equals(service.AsSlice()...),
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, equals(unix.IPPROTO_TCP),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, equals(port(servicePort)...),
		&expr.Immediate{Register: 1, Data: r.address.Addr().AsSlice()}, &expr.Immediate{Register: 2, Data: port(r.address.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2},
	}
	batch := &nftables.Conn{}
	table := batch.AddTable(redirectTable(family))
	for name, hook := range map[string]*nftables.ChainHook{"prerouting": nftables.ChainHookPrerouting, "output": nftables.ChainHookOutput} {
		chain := batch.AddChain(&nftables.Chain{
			Name: name, Table: table, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest - 20),
		})
		batch.FlushChain(chain)
		batch.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
	}
	if err := batch.Flush(); err != nil {
		return fmt.Errorf("add the nftables table postern: %w; load the nf_tables and nft_nat modules", err)
	}
	return nil
}

// close leaves the Service to kube-proxy again.
func (r *apiRedirect) close() {
	removeRedirect()
	r.stop()
	r.serving.Wait()
}

func removeRedirect() {
	batch := &nftables.Conn{}
	tables, _ := batch.ListTables() // a kernel without nftables has none
	for _, table := range tables {
		if table.Name == redirectTable(table.Family).Name {
			batch.DelTable(table)
		}
	}
	_ = batch.Flush() // only a race with another removal fails
}
