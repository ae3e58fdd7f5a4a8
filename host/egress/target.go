package egress

import (
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
)

const maxHostName = 253

// A target is a destination as the client asked for it.
type target struct {
	host string     // canonical: a name is in lower case, an address unmapped
	ip   netip.Addr // invalid for a name
	port uint16
	// rooted is set if the name ended in a dot, which turns DNS search lists off.
	rooted bool
}

// parseTarget gives each destination one spelling, so that no other spelling
// slips past a policy.
func parseTarget(text string) (target, *Failure) {
	bad := func(why string) (target, *Failure) {
		return target{}, fail(ReasonBadTarget, HopRequest, "target %q %s", plaintext.Line(text, 100), why).
			cure("write HOST:PORT, as in 10.42.0.3:443 or [fd00::3]:443")
	}
	host, digits, err := net.SplitHostPort(text)
	if err != nil {
		return bad("is not a host and a port")
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return bad("has no port from 1 to 65535")
	}
	t := target{port: uint16(port)}
	if ip, err := netip.ParseAddr(host); err == nil {
		if ip.Zone() != "" {
			return bad("has a zone, which means nothing on another host")
		}
		t.ip = ip.Unmap()
		t.host = t.ip.String()
		return t, nil
	}
	host, t.rooted = strings.CutSuffix(host, ".")
	if !validName(host) || strings.HasPrefix(text, "[") {
		return bad("has neither an IP address nor a host name")
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return target{host: host, ip: ip, port: t.port}, nil
	}
	t.host = strings.ToLower(host)
	return t, nil
}

func validName(name string) bool {
	if len(name) > maxHostName {
		return false
	}
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > 63 || strings.ContainsFunc(label, foreignToNames) {
			return false
		}
	}
	return true
}

func foreignToNames(r rune) bool {
	switch {
	case 'a' <= r && r <= 'z', 'A' <= r && r <= 'Z', '0' <= r && r <= '9':
		return false
	}
	return r != '-' && r != '_'
}

// name returns the host as a resolver should see it.
func (t target) name() string {
	if t.rooted {
		return t.host + "."
	}
	return t.host
}

func (t target) String() string { return net.JoinHostPort(t.name(), strconv.Itoa(int(t.port))) }
