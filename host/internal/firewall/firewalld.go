package firewall

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// podBridge is the pod network's bridge, which an operator may trust in the place of its network.
const podBridge = "postern0"

// servicePorts are those of firewalld's stock services that cover a port of Postern's.
var servicePorts = map[string]string{
	"https": "443/tcp", "kube-apiserver": "6443/tcp", "etcd-client": "2379/tcp", "etcd-server": "2380/tcp", "wireguard": "51820/udp",
	"kube-control-plane": "2379,2380,6443/tcp", "kube-control-plane-secure": "2379,2380,6443/tcp", "kube-api": "6443/tcp",
}

var richPort = regexp.MustCompile(` port port="([^"]*)" protocol="([^"]*)"`)

type zone struct {
	name                       string
	acceptsAll                 bool
	interfaces, sources, ports []string
}

type firewalld struct {
	zones []zone
	// main is the zone of the interface at which other machines arrive, and fallback that of the pods' bridge.
	main, fallback zone
}

// parseFirewalld reads the output of firewall-cmd --list-all-zones.
func parseFirewalld(text, defaultZone, mainInterface string) (f firewalld, ok bool) {
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		switch {
		case len(words) == 0:
		case strings.HasPrefix(line, words[0]):
			f.zones = append(f.zones, zone{name: words[0]})
		case len(f.zones) > 0:
			f.zones[len(f.zones)-1].read(words)
		}
	}
	for _, z := range f.zones {
		if z.name == defaultZone {
			f.fallback = z
		}
		if slices.Contains(z.interfaces, mainInterface) {
			f.main = z
		}
	}
	if f.main.name == "" {
		f.main = f.fallback
	}
	return f, f.main.name != ""
}

func (z *zone) read(words []string) {
	switch values := words[1:]; words[0] {
	case "target:":
		z.acceptsAll = slices.Contains(values, "ACCEPT")
	case "interfaces:":
		z.interfaces = values
	case "sources:":
		z.sources = values
	case "ports:":
		z.ports = append(z.ports, values...)
	case "services:":
		for _, service := range values {
			z.ports = append(z.ports, servicePorts[service])
		}
	case "rule":
		rule := strings.Join(words, " ")
		switch port := richPort.FindStringSubmatch(rule); {
		case !slices.Contains(values, "accept"):
		case port != nil:
			z.ports = append(z.ports, port[1]+"/"+port[2])
		case slices.Contains(values, "service"):
			for service, ports := range servicePorts {
				if slices.Contains(values, `name="`+service+`"`) {
					z.ports = append(z.ports, ports)
				}
			}
		case !slices.Contains(values, "protocol") && !slices.Contains(values, "icmp-type"):
			z.ports = append(z.ports, "1-65535")
		}
	}
}

func (f firewalld) admits(port Port, needs Needs) bool {
	return slices.ContainsFunc(f.zones, func(z zone) bool {
		applies := z.name == f.main.name || slices.ContainsFunc(z.sources, func(source string) bool { return !needs.isInternal(source) })
		return applies && (z.acceptsAll || slices.ContainsFunc(z.ports, port.within))
	})
}

func (f firewalld) forwards(pods netip.Prefix) bool {
	return f.fallback.acceptsAll || slices.ContainsFunc(f.zones, func(z zone) bool {
		return z.acceptsAll && (slices.Contains(z.interfaces, podBridge) || slices.ContainsFunc(z.sources, func(source string) bool {
			network, err := netip.ParsePrefix(source)
			return err == nil && covers(network, pods)
		}))
	})
}

func (f firewalld) command(ports []Port, networks []netip.Prefix) string {
	var steps []string
	for _, port := range ports {
		steps = append(steps, "firewall-cmd --permanent --zone="+f.main.name+" --add-port="+port.String())
	}
	for _, network := range networks {
		steps = append(steps, "firewall-cmd --permanent --zone=trusted --add-source="+network.String())
	}
	return strings.Join(append(steps, "firewall-cmd --reload"), " && ")
}
