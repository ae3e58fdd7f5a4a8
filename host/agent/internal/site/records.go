package site

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
)

// ttl is short, so that CoreDNS is soon asked again.
const ttl = 5

func header(name string, kind uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
}

// records returns all that a name under domain has. Both are fully qualified.
func (v *View) records(name, domain string) (records []dns.RR, exists bool) {
	labels := dns.SplitDomainName(strings.ToLower(name))
	labels = labels[:len(labels)-dns.CountLabel(domain)]
	slices.Reverse(labels)
	switch {
	// Some resolvers take a missing parent to mean that nothing is below it.
	case len(labels) == 0 || len(labels) == 1 && (labels[0] == "svc" || labels[0] == "pod"):
		return nil, true
	case len(labels) == 3 && labels[0] == "pod":
		records = addressRecords(name, strings.ReplaceAll(labels[2], "-", "."), strings.ReplaceAll(labels[2], "-", ":"))
		return records, len(records) > 0
	case len(labels) < 3 || labels[0] != "svc":
		return nil, false
	}
	key := types.NamespacedName{Namespace: labels[1], Name: labels[2]}
	service, below := v.services[key], labels[3:]
	if service == nil {
		return nil, false
	}
	own := key.Name + "." + key.Namespace + ".svc." + domain
	headless := service.Spec.ClusterIP == corev1.ClusterIPNone
	switch {
	case len(below) == 0 && service.Spec.Type == corev1.ServiceTypeExternalName:
		records = []dns.RR{&dns.CNAME{Hdr: header(name, dns.TypeCNAME), Target: dns.Fqdn(service.Spec.ExternalName)}}
	case len(below) == 0 && !headless:
		records = addressRecords(name, service.Spec.ClusterIPs...)
	case len(below) == 0:
		members := v.members(key)
		if slices.ContainsFunc(members, func(m member) bool { return m.own }) {
			members = slices.DeleteFunc(members, func(m member) bool { return !m.own })
		}
		for _, m := range members {
			records = append(records, addressRecords(name, m.address)...)
		}
	case len(below) == 1:
		for _, m := range v.members(key) {
			if m.host == below[0] {
				records = append(records, addressRecords(name, m.address)...)
			}
		}
	case len(below) == 2:
		add := func(port string, protocol corev1.Protocol, number int32, target string) {
			if below[1] == "_"+port && strings.EqualFold(below[0], "_"+string(protocol)) {
				records = append(records, &dns.SRV{Hdr: header(name, dns.TypeSRV), Weight: 100, Port: uint16(number), Target: target})
			}
		}
		if !headless {
			for _, port := range service.Spec.Ports {
				add(port.Name, port.Protocol, port.Port, own)
			}
			break
		}
		for _, m := range v.members(key) {
			for _, port := range m.ports {
				if port.Name != nil && port.Protocol != nil && port.Port != nil {
					add(*port.Name, *port.Protocol, *port.Port, m.host+"."+own)
				}
			}
		}
	}
	return dns.Dedup(records, nil), len(records) > 0
}

// A member is a ready endpoint of a Service.
type member struct {
	host, address string
	own           bool
	ports         []discoveryv1.EndpointPort
}

func (v *View) members(service types.NamespacedName) (members []member) {
	for _, slice := range v.slices[service] {
		for _, e := range slice.Endpoints {
			if !isReady(e) || len(e.Addresses) == 0 {
				continue
			}
			m := member{host: strings.NewReplacer(".", "-", ":", "-").Replace(e.Addresses[0]), address: e.Addresses[0], own: v.isOwn(e), ports: slice.Ports}
			if e.Hostname != nil {
				m.host = *e.Hostname
			}
			members = append(members, m)
		}
	}
	return members
}

// addressRecords skips what is not an address.
func addressRecords(name string, addresses ...string) (records []dns.RR) {
	for _, address := range addresses {
		switch ip, _ := netip.ParseAddr(address); {
		case ip.Is4():
			records = append(records, &dns.A{Hdr: header(name, dns.TypeA), A: ip.AsSlice()})
		case ip.Is6():
			records = append(records, &dns.AAAA{Hdr: header(name, dns.TypeAAAA), AAAA: ip.AsSlice()})
		}
	}
	return records
}
