package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// AllowRule is one entry of egress-allow.
type AllowRule struct {
	Prefix netip.Prefix
	Ports  []PortRange // empty means every port
}

// PortRange is an inclusive range of TCP ports.
type PortRange struct{ First, Last uint16 }

// ParseAllowRule reads CIDR, CIDR:PORTS or an address in the place of the
// CIDR. PORTS is a comma-joined list of ports and FIRST-LAST ranges. IPv6 may
// stand in brackets, and must if it has ports but no prefix length.
func ParseAllowRule(text string) (AllowRule, error) {
	network, ports, hasPorts := splitAllowRule(strings.TrimSpace(text))
	var rule AllowRule
	if addr, err := parseAddr(network); err == nil {
		rule.Prefix = netip.PrefixFrom(addr, addr.BitLen())
	} else if rule.Prefix, err = parsePrefix(network); err != nil {
		return AllowRule{}, err
	}
	if !hasPorts {
		return rule, nil
	}
	for part := range strings.SplitSeq(ports, ",") {
		first, last, isRange := strings.Cut(part, "-")
		if !isRange {
			last = first
		}
		lo, errLo := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
		hi, errHi := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
		if errLo != nil || errHi != nil || lo == 0 || lo > hi {
			return AllowRule{}, fmt.Errorf("%s is not a port from 1 to 65535, or a range such as 8000-8100", quote(part))
		}
		rule.Ports = append(rule.Ports, PortRange{uint16(lo), uint16(hi)})
	}
	return rule, nil
}

func splitAllowRule(text string) (network, ports string, hasPorts bool) {
	if inner, ok := strings.CutPrefix(text, "["); ok {
		if addr, rest, closed := strings.Cut(inner, "]"); closed {
			length, ports, hasPorts := strings.Cut(rest, ":")
			if length == "" || length[0] == '/' {
				return addr + length, ports, hasPorts
			}
		}
		return text, "", false
	}
	if addr, rest, ok := strings.Cut(text, "/"); ok {
		length, ports, hasPorts := strings.Cut(rest, ":")
		return addr + "/" + length, ports, hasPorts
	}
	if strings.Count(text, ":") == 1 {
		return strings.Cut(text, ":")
	}
	return text, "", false
}

// Allows reports whether the rule covers the destination.
func (r AllowRule) Allows(dest netip.AddrPort) bool {
	if !r.Prefix.Contains(dest.Addr().Unmap()) {
		return false
	}
	return len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(p PortRange) bool {
		return p.First <= dest.Port() && dest.Port() <= p.Last
	})
}

// String returns the form that ParseAllowRule reads.
func (r AllowRule) String() string {
	text, separator := r.Prefix.String(), ":"
	for _, p := range r.Ports {
		text += separator + strconv.Itoa(int(p.First))
		if p.Last != p.First {
			text += "-" + strconv.Itoa(int(p.Last))
		}
		separator = ","
	}
	return text
}

// splitAllowRules parts comma-joined rules. A piece that is only a port or a
// range belongs to the rule before it.
func splitAllowRules(text string) []string {
	var rules []string
	for _, piece := range splitCommas(text) {
		if len(rules) > 0 && strings.Trim(piece, "0123456789- ") == "" {
			rules[len(rules)-1] += "," + piece
		} else {
			rules = append(rules, piece)
		}
	}
	return rules
}
