package egress

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/routes"
)

const subjectForms = "write HOST:PORT, pod/NAMESPACE/NAME:PORT, svc/NAMESPACE/NAME:PORT or node/NAME"

// A subject is an object that postern explain is asked about.
type subject struct {
	kind            string // pod, service or node; empty for a plain target
	namespace, name string
	port            string // a number, a Service port's name, or empty
}

func parseSubject(text string) (subject, error) {
	kind, rest, ok := strings.Cut(text, "/")
	if !ok {
		return subject{}, nil
	}
	var s subject
	s.name, s.port, _ = strings.Cut(rest, ":")
	switch strings.ToLower(kind) {
	case "pod", "pods", "po":
		s.kind = "pod"
	case "svc", "service", "services":
		s.kind = "service"
	case "node", "nodes", "no":
		s.kind = "node"
	}
	if s.kind != "node" {
		s.namespace, s.name, _ = strings.Cut(s.name, "/")
	}
	if s.kind == "" || !validName(s.name) || s.kind != "node" && !validName(s.namespace) {
		return subject{}, fmt.Errorf("cannot explain %q; %s", plaintext.Line(text, maxRecorded), subjectForms)
	}
	return s, nil
}

// targetOf returns what the API server would send in its CONNECT for s.
func (r *Router) targetOf(s subject) (string, error) {
	switch s.kind {
	case "pod":
		return podTarget(s, r.index.Pod(s.namespace, s.name))
	case "service":
		return serviceTarget(s, r.index.Service(s.namespace, s.name))
	}
	n := r.index.Node(s.name)
	if n == nil {
		return "", fmt.Errorf("there is no node %s; postern routes lists the known ones", s.name)
	}
	if s.port == "" {
		s.port = strconv.Itoa(int(n.KubeletPort))
	}
	return net.JoinHostPort(r.kubeletHost(n), s.port), nil
}

// kubeletHost returns the address by which the API server dials the node.
func (r *Router) kubeletHost(n *routes.Node) string {
	switch {
	case r.byAlias && n.Alias != "":
		return n.Alias
	case r.byName || !n.IP().IsValid():
		return n.Name
	}
	return n.IP().String()
}

func podTarget(s subject, p *routes.Pod) (string, error) {
	name := s.namespace + "/" + s.name
	switch {
	case p == nil:
		return "", fmt.Errorf("there is no pod %s; check the namespace and the name", name)
	case p.Finished:
		return "", fmt.Errorf("pod %s has finished, and so has no address; its logs come from node/%s", name, p.Node)
	case len(p.IPs) == 0:
		return "", fmt.Errorf("pod %s has no IP yet; kubectl describe pod says what it waits for", name)
	case s.port == "":
		return "", fmt.Errorf("give a port, as in pod/%s:8080; logs, exec and port-forward go to the kubelet, which is node/%s", name, p.Node)
	}
	return net.JoinHostPort(p.IPs[0].String(), s.port), nil
}

func serviceTarget(s subject, service *routes.Service) (string, error) {
	name := s.namespace + "/" + s.name
	if service == nil {
		return "", fmt.Errorf("there is no service %s; check the namespace and the name", name)
	}
	if service.ExternalName != "" && s.port != "" {
		if _, err := strconv.Atoi(s.port); err == nil {
			return net.JoinHostPort(service.ExternalName, s.port), nil
		}
	}
	if service.Headless() {
		return "", fmt.Errorf("service %s is headless, so the API server calls no webhook or aggregated API behind it, unless its enable-aggregator-routing is set; explain one of its pods", name)
	}
	offered := make([]string, len(service.Ports))
	for i, port := range service.Ports {
		number := strconv.Itoa(int(port.Number))
		if s.port == number || s.port != "" && s.port == port.Name || s.port == "" && len(service.Ports) == 1 {
			if service.ExternalName != "" {
				return net.JoinHostPort(service.ExternalName, number), nil
			}
			return netip.AddrPortFrom(service.IPs[0], port.Number).String(), nil
		}
		if offered[i] = number; port.Name != "" {
			offered[i] += " (" + port.Name + ")"
		}
	}
	if len(offered) == 0 {
		return "", fmt.Errorf("service %s declares no TCP port", name)
	}
	return "", fmt.Errorf("give one of the TCP ports of service %s: %s", name, strings.Join(offered, ", "))
}
