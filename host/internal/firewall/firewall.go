// Package firewall notices a firewalld or ufw that blocks what this machine needs. It changes no rule.
//
// It reads what their commands print, and errs towards silence: a port counts
// as open if any rule admits it from anywhere outside the cluster's own networks.
package firewall

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/hostaddr"
	"github.com/postern-project/postern/host/process"
)

// Both commands are Python programs, too costly to run for each health probe.
const (
	checkEvery        = 2 * time.Minute
	checkBlockedEvery = 15 * time.Second
)

// A Protocol is spelled as both firewalls spell it.
type Protocol string

// The protocols of ports.
const (
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)

// A Port is one at which other machines reach this one.
type Port struct {
	Number   uint16
	Protocol Protocol
	Use      string
	// Optional ports are named when they are closed, but are no fault.
	Optional bool
}

func (p Port) String() string { return fmt.Sprintf("%d/%s", p.Number, p.Protocol) }

// within reports whether p is in a list such as 80,8000-8100/tcp. Without a protocol the list covers both.
func (p Port) within(list string) bool {
	ranges, protocol, _ := strings.Cut(list, "/")
	if protocol != "" && Protocol(protocol) != p.Protocol {
		return false
	}
	return slices.ContainsFunc(strings.Split(strings.ReplaceAll(ranges, ":", "-"), ","), func(text string) bool {
		from, to, isRange := strings.Cut(text, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(from)
		last, err2 := strconv.Atoi(to)
		return err1 == nil && err2 == nil && first <= int(p.Number) && int(p.Number) <= last
	})
}

// Needs is what must pass the firewall.
type Needs struct {
	// Address is where other machines reach this one.
	Address netip.Addr
	Ports   []Port
	// Forward holds the pods' networks, if this machine routes their packets.
	Forward []netip.Prefix
	// Internal networks are no source of another machine's connections.
	Internal []netip.Prefix
}

func (n Needs) isInternal(source string) bool {
	network, err := netip.ParsePrefix(source)
	return err == nil && slices.ContainsFunc(n.Internal, func(p netip.Prefix) bool { return covers(p, network) })
}

func covers(outer, inner netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Overlaps(inner)
}

// rules are those of one running firewall.
type rules interface {
	admits(Port, Needs) bool
	forwards(netip.Prefix) bool
	// command returns what an operator runs to let these through.
	command([]Port, []netip.Prefix) string
}

// A verdict is what one firewall does to the needs.
type verdict struct {
	blocked bool
	detail  string
}

func judge(name string, r rules, needs Needs) verdict {
	var ports []Port
	var blocked, closed []string
	for _, port := range needs.Ports {
		switch text := fmt.Sprintf("%s (%s)", port, port.Use); {
		case r.admits(port, needs):
		case port.Optional:
			closed = append(closed, text)
		default:
			ports, blocked = append(ports, port), append(blocked, text)
		}
	}
	networks := slices.DeleteFunc(slices.Clone(needs.Forward), r.forwards)
	for _, network := range networks {
		blocked = append(blocked, "the pods' traffic in "+network.String())
	}
	v := verdict{detail: name + " admits what is needed"}
	if len(blocked) > 0 {
		v = verdict{true, fmt.Sprintf("%s blocks %s; run: %s", name, strings.Join(blocked, ", "), r.command(ports, networks))}
	}
	if len(closed) > 0 {
		v.detail += "; closed but optional: " + strings.Join(closed, ", ")
	}
	return v
}

// output fails if the program is absent, the firewall is stopped, or this user may not ask it.
func output(ctx context.Context, program string, args ...string) (string, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return "", err
	}
	return process.Output(ctx, nil, "env", append([]string{"LC_ALL=C", "LANGUAGE=C", path}, args...)...)
}

func check(ctx context.Context, needs Needs) []verdict {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	var verdicts []verdict
	if fallback, err := output(ctx, "firewall-cmd", "--get-default-zone"); err == nil {
		if text, err := output(ctx, "firewall-cmd", "--list-all-zones"); err == nil {
			if r, ok := parseFirewalld(text, strings.TrimSpace(fallback), hostaddr.InterfaceOf(needs.Address)); ok {
				verdicts = append(verdicts, judge("firewalld", r, needs))
			}
		}
	}
	if text, err := output(ctx, "ufw", "status", "verbose"); err == nil {
		if r, ok := parseUFW(text); ok {
			verdicts = append(verdicts, judge("ufw", r, needs))
		}
	}
	return verdicts
}

// A Watcher checks the needs at its start and from time to time.
type Watcher struct {
	needs    Needs
	log      *slog.Logger
	verdicts atomic.Pointer[[]verdict]
}

// NewWatcher runs nothing yet.
func NewWatcher(needs Needs, log *slog.Logger) *Watcher {
	w := &Watcher{needs: needs, log: log}
	w.verdicts.Store(new([]verdict))
	return w
}

// Run logs each new fault, until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	for {
		verdicts, pause := check(ctx, w.needs), checkEvery
		before := *w.verdicts.Swap(&verdicts)
		for _, v := range verdicts {
			if !v.blocked {
				continue
			}
			if pause = checkBlockedEvery; !slices.Contains(before, v) {
				w.log.Warn("This machine's firewall is in the way", "cause", v.detail)
			}
		}
		if !background.Pause(ctx, pause) {
			return
		}
	}
}

// Items returns a line of status for each running firewall. None gates readiness, since the reading may be wrong.
func (w *Watcher) Items(name string) []health.Item {
	var items []health.Item
	for _, v := range *w.verdicts.Load() {
		items = append(items, health.Item{Name: name, Detail: v.detail, Healthy: !v.blocked})
	}
	return items
}
