//go:build linux

package lab

import (
	"net"
	"net/netip"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

// Resolve has the lab's name server, on the hub, answer for a name. It knows no names but those given here.
func (l *Lab) Resolve(t T, name string, ips ...netip.Addr) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.names == nil {
		var conn net.PacketConn
		must(t, "starting the name server", l.Hub.InNetwork(func() (err error) {
			conn, err = net.ListenPacket("udp", l.Hub.Address(53))
			return err
		}))
		l.Hub.closeAtPowerOff(conn)
		l.names = map[string][]netip.Addr{}
		go l.serveNames(conn)
	}
	l.names[strings.ToLower(name)+"."] = ips
}

func (l *Lab) serveNames(conn net.PacketConn) {
	packet := make([]byte, 4096)
	for {
		n, client, err := conn.ReadFrom(packet)
		if err != nil {
			return
		}
		var query dnsmessage.Message
		if query.Unpack(packet[:n]) != nil || len(query.Questions) != 1 {
			continue
		}
		if reply, err := l.answer(query).Pack(); err == nil {
			_, _ = conn.WriteTo(reply, client) // the client asks again
		}
	}
}

func (l *Lab) answer(query dnsmessage.Message) *dnsmessage.Message {
	reply := &dnsmessage.Message{Header: query.Header, Questions: query.Questions}
	reply.Response, reply.RecursionAvailable = true, true
	question := query.Questions[0]
	l.mu.Lock()
	ips, known := l.names[strings.ToLower(question.Name.String())]
	l.mu.Unlock()
	if !known {
		reply.RCode = dnsmessage.RCodeNameError
	}
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET}
	for _, ip := range ips {
		switch {
		case question.Type == dnsmessage.TypeA && ip.Is4():
			reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: ip.As4()}})
		case question.Type == dnsmessage.TypeAAAA && ip.Is6():
			reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: ip.As16()}})
		}
	}
	return reply
}
