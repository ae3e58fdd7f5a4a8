package settings

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Networks is a list such as [192.168.50.0/24, 2001:db8::7]. One value serves for a list.
type Networks []netip.Prefix

// Contains reports whether one of the networks holds ip.
func (n Networks) Contains(ip netip.Addr) bool {
	return slices.ContainsFunc(n, func(p netip.Prefix) bool { return p.Contains(ip) })
}

// UnmarshalJSON implements [json.Unmarshaler].
func (n *Networks) UnmarshalJSON(data []byte) (err error) {
	*n, err = parseList(data, parseNetwork)
	return err
}

func parseNetwork(text string) (netip.Prefix, error) {
	network, err := netip.ParsePrefix(text)
	if ip, ipErr := netip.ParseAddr(text); ipErr == nil && ip.Zone() == "" {
		network, err = ip.Prefix(ip.BitLen())
	}
	switch {
	case err != nil:
		return network, errors.New(strconv.Quote(text) + " is not an address or a network such as 192.168.50.0/24")
	case network.Addr().Is4In6():
		// Requests hold IPv4 addresses as such, so this would never match.
		return network, errors.New(strconv.Quote(text) + " is IPv4-mapped; write it as IPv4")
	case network != network.Masked():
		return network, errors.New(strconv.Quote(text) + " has host bits set; did you mean " + network.Masked().String() + "?")
	}
	return network, nil
}

// Ports is a list such as [443, 8000-8100]. One value serves for a list.
type Ports []PortRange

// PortRange includes both its ends.
type PortRange struct{ First, Last uint16 }

// Contains reports whether port is listed.
func (p Ports) Contains(port uint16) bool {
	return slices.ContainsFunc(p, func(r PortRange) bool { return r.First <= port && port <= r.Last })
}

// UnmarshalJSON implements [json.Unmarshaler].
func (p *Ports) UnmarshalJSON(data []byte) (err error) {
	*p, err = parseList(data, parsePortRange)
	return err
}

func parsePortRange(text string) (PortRange, error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last {
		return PortRange{}, errors.New(strconv.Quote(text) + " is not a port or a range such as 8000-8100")
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

// Domains is a list such as [login.example.com, "*.lab.example"], where * stands
// for one or more labels. One value serves for a list.
type Domains []string

// Contains reports whether host is listed. Case and a final dot do not matter.
func (d Domains) Contains(host string) bool {
	if len(d) == 0 {
		return false
	}
	host = canonical(host)
	return slices.ContainsFunc(d, func(domain string) bool {
		suffix, wild := strings.CutPrefix(domain, "*")
		return host == domain || wild && strings.HasSuffix(host, suffix)
	})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (d *Domains) UnmarshalJSON(data []byte) (err error) {
	*d, err = parseList(data, parseDomain)
	return err
}

func parseDomain(text string) (string, error) {
	domain := canonical(text)
	name := strings.TrimPrefix(domain, "*.")
	if name == "" || name[0] == '.' || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
		return "", errors.New(strconv.Quote(text) + ` is not a name such as login.example.com or "*.example.com"`)
	}
	return domain, nil
}

func canonical(host string) string { return strings.ToLower(strings.TrimSuffix(host, ".")) }

// parseList returns nil for null, and otherwise a list that is not nil.
func parseList[T any](data []byte, parse func(string) (T, error)) ([]T, error) {
	if string(data) == "null" {
		return nil, nil
	}
	items := []json.RawMessage{data}
	if bytes.HasPrefix(data, []byte("[")) {
		items = nil
		if err := json.Unmarshal(data, &items); err != nil {
			return nil, err
		}
	}
	list := make([]T, len(items))
	for i, item := range items {
		var text string
		if json.Unmarshal(item, &text) != nil {
			text = string(item) // a number, or something for parse to refuse
		}
		var err error
		if list[i], err = parse(strings.TrimSpace(text)); err != nil {
			return nil, err
		}
	}
	return list, nil
}
