package site

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
)

const (
	// maxPending bounds the queries that wait for an outside name server, and the TCP connections.
	maxPending = 128
	// forwardTimeout is short: the link is down, and a pod's resolver waits five seconds in all.
	forwardTimeout = time.Second
	maxAliases     = 8
)

// DNS answers for the cluster's domain from a View, and passes other names on.
type DNS struct {
	domain    string
	view      func() *View
	clients   []netip.Prefix
	upstreams func() []string
	pending   *semaphore.Weighted
}

// NewDNS answers only clients. upstreams returns the host and port of each outside name server.
func NewDNS(domain string, view func() *View, clients []netip.Prefix, upstreams func() []string) *DNS {
	return &DNS{domain: dns.Fqdn(domain), view: view, clients: clients, upstreams: upstreams, pending: semaphore.NewWeighted(maxPending)}
}

// NameServers reads a resolver file anew at each call, since DHCP rewrites it.
func NameServers(file string) func() []string {
	return func() (addresses []string) {
		if config, err := dns.ClientConfigFromFile(file); err == nil {
			for _, server := range config.Servers {
				addresses = append(addresses, net.JoinHostPort(server, config.Port))
			}
		}
		return addresses
	}
}

// Listen answers on free ports of ip until ctx ends.
func (d *DNS) Listen(ctx context.Context, running *sync.WaitGroup, ip netip.Addr) (Resolver, error) {
	address := netip.AddrPortFrom(ip, 0)
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
	if err != nil {
		return Resolver{}, err
	}
	tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		_ = udp.Close()
		return Resolver{}, err
	}
	context.AfterFunc(ctx, func() { _, _ = udp.Close(), tcp.Close() })
	// Each fails only once its socket is closed.
	running.Go(func() { _ = dns.ActivateAndServe(nil, udp, d) })
	running.Go(func() { _ = dns.ActivateAndServe(netutil.LimitListener(tcp, maxPending), nil, d) })
	return Resolver{IP: ip, UDP: addrPort(udp.LocalAddr()).Port(), TCP: addrPort(tcp.Addr()).Port()}, nil
}

func addrPort(address net.Addr) netip.AddrPort {
	parsed, _ := netip.ParseAddrPort(address.String())
	return parsed
}

// ServeDNS implements dns.Handler. The server has checked that there is one question.
func (d *DNS) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	from, network := addrPort(w.RemoteAddr()).Addr().Unmap(), w.RemoteAddr().Network()
	if len(query.Question) != 1 || !slices.ContainsFunc(d.clients, func(p netip.Prefix) bool { return p.Contains(from) }) {
		_ = w.WriteMsg(new(dns.Msg).SetRcode(query, dns.RcodeRefused))
		return
	}
	reply := d.answer(query)
	if network == "udp" {
		size := dns.MinMsgSize
		if options := query.IsEdns0(); options != nil {
			size = int(options.UDPSize())
		}
		reply.Truncate(size)
	}
	_ = w.WriteMsg(reply) // the client asks again
}

func (d *DNS) answer(query *dns.Msg) *dns.Msg {
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	reply.RecursionAvailable = true
	for range maxAliases {
		if !dns.IsSubDomain(d.domain, question.Name) {
			outside := d.forward(question)
			reply.Rcode, reply.Answer, reply.Ns = outside.Rcode, append(reply.Answer, outside.Answer...), outside.Ns
			return reply
		}
		reply.Authoritative = true
		records, exists := d.view().records(question.Name, d.domain)
		if !exists {
			reply.Rcode = dns.RcodeNameError
		}
		var alias *dns.CNAME
		for _, record := range records {
			if alias, _ = record.(*dns.CNAME); alias != nil || record.Header().Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		if alias == nil || question.Qtype == dns.TypeCNAME {
			return reply
		}
		question.Name = alias.Target
	}
	return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
}

func (d *DNS) forward(question dns.Question) *dns.Msg {
	query := new(dns.Msg).SetQuestion(question.Name, question.Qtype).SetEdns0(dns.DefaultMsgSize, false)
	if d.pending.TryAcquire(1) {
		defer d.pending.Release(1)
		for _, upstream := range d.upstreams() {
			if reply, _, err := (&dns.Client{Timeout: forwardTimeout}).Exchange(query, upstream); err == nil && !reply.Truncated {
				return reply
			}
		}
	}
	return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
}
