package firewall

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

var (
	ufwRule = regexp.MustCompile(`^(.+?) +(ALLOW|LIMIT|DENY|REJECT) (IN|FWD) +(\S+)`)
	// ufwPorts finds the ports in a destination such as "192.0.2.5 6443/tcp on eth0".
	ufwPorts = regexp.MustCompile(`^(?:\S+ )?([\d,]+(?::\d+)?(?:,[\d:,]+)?(?:/[a-z]+)?)(?: |$)`)
)

type inputRule struct {
	allows        bool
	ports, source string
}

type ufw struct {
	allowsByDefault, rejectsRouted bool
	input                          []inputRule
}

// parseUFW reads the output of ufw status verbose, and reports whether ufw is active.
func parseUFW(text string) (u ufw, active bool) {
	routeRule := false
	for line := range strings.Lines(text) {
		switch rule := ufwRule.FindStringSubmatch(line); {
		case strings.HasPrefix(line, "Default:"):
			active = true
			u.allowsByDefault, u.rejectsRouted = strings.Contains(line, "allow (incoming)"), strings.Contains(line, "reject (routed)")
		case rule == nil || strings.HasSuffix(rule[1], " on "+podBridge) && rule[3] == "IN":
		case rule[3] == "FWD":
			routeRule = routeRule || rule[2] == "ALLOW"
		default:
			r := inputRule{allows: rule[2] == "ALLOW" || rule[2] == "LIMIT", ports: "1-65535", source: rule[4]}
			if ports := ufwPorts.FindStringSubmatch(rule[1]); ports != nil {
				r.ports = ports[1]
			}
			u.input = append(u.input, r)
		}
	}
	u.rejectsRouted = u.rejectsRouted && !routeRule
	return u, active
}

// admits follows the first rule that decides.
func (u ufw) admits(port Port, needs Needs) bool {
	i := slices.IndexFunc(u.input, func(r inputRule) bool {
		return port.within(r.ports) && (r.allows && !needs.isInternal(r.source) || r.source == "Anywhere")
	})
	if i < 0 {
		return u.allowsByDefault
	}
	return u.input[i].allows
}

// forwards is true under "deny (routed)" too: that is the chain's policy, and the pod network's own rule comes before it.
func (u ufw) forwards(netip.Prefix) bool { return !u.rejectsRouted }

func (ufw) command(ports []Port, networks []netip.Prefix) string {
	var steps []string
	for _, port := range ports {
		steps = append(steps, "ufw prepend allow "+port.String())
	}
	for _, network := range networks {
		steps = append(steps, "ufw route allow from "+network.String(), "ufw route allow to "+network.String())
	}
	return strings.Join(steps, " && ")
}
