package podnet

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/process"
)

// The rules go through iptables, not a table of our own in nftables: where a
// firewall or Docker drops forwarded packets, only a rule in that same chain
// can accept them. kube-proxy and portmap need the program anyway.
const (
	natChain     = "POSTERN-POSTROUTING"
	forwardChain = "POSTERN-FORWARD"
	sourceChain  = "POSTERN-PREROUTING"
)

// nodeChains are prefixes of the chains that pods leave behind: ours, portmap's, kube-proxy's and the kubelet's.
var nodeChains = []string{"POSTERN-", "CNI-HOSTPORT-", "CNI-DN-", "KUBE-"}

// rules returns input for iptables-restore that refills our chains in one step.
func rules(backend Backend, cluster netip.Prefix) string {
	multicast := "ff00::/8"
	if cluster.Addr().Is4() {
		multicast = "224.0.0.0/4"
	}
	lines := []string{
		"*filter", ":" + forwardChain + " - [0:0]",
		fmt.Sprintf("-A %s -s %s -j ACCEPT", forwardChain, cluster),
		fmt.Sprintf("-A %s -d %s -j ACCEPT", forwardChain, cluster),
		"COMMIT",
		"*nat", ":" + natChain + " - [0:0]",
		fmt.Sprintf("-A %s -s %s -d %[2]s -j RETURN", natChain, cluster),
		fmt.Sprintf("-A %s -s %s ! -d %s -j MASQUERADE --random-fully", natChain, cluster, multicast),
	}
	if link := backend.link(); link != "" {
		// An answer to any other source would not come back through the overlay.
		lines = append(lines, fmt.Sprintf("-A %s -o %s -j MASQUERADE --random-fully", natChain, link))
	}
	lines = append(lines, "COMMIT", "*mangle", ":"+sourceChain+" - [0:0]")
	if backend == WireGuard {
		// A pod's address is believed only from our own links, or a neighbour could send from it in the clear.
		lines = append(lines,
			fmt.Sprintf("-A %s -i lo -j RETURN", sourceChain),
			fmt.Sprintf("-A %s ! -i postern+ -s %s -j DROP", sourceChain, cluster))
	}
	return strings.Join(append(lines, "COMMIT", ""), "\n")
}

func ensureRules(ctx context.Context, backend Backend, cluster netip.Prefix) error {
	program := "ip6tables"
	if cluster.Addr().Is4() {
		program = "iptables"
	}
	if _, err := process.Output(ctx, strings.NewReader(rules(backend, cluster)), program+"-restore", "--wait", "--noflush"); err != nil {
		return err
	}
	// Appended, so that kube-proxy and any network policy see a packet first.
	for _, jump := range [][3]string{{"filter", "FORWARD", forwardChain}, {"nat", "POSTROUTING", natChain}, {"mangle", "PREROUTING", sourceChain}} {
		edit := func(verb string) error {
			_, err := process.Output(ctx, nil, program, "--wait", "-t", jump[0], verb, jump[1], "-j", jump[2])
			return err
		}
		if edit("-C") != nil {
			if err := edit("-A"); err != nil {
				return err
			}
		}
	}
	return nil
}

func removeRules(ctx context.Context) error {
	var errs []error
	for _, program := range []string{"iptables", "ip6tables"} {
		saved, err := process.Output(ctx, nil, program+"-save")
		if errors.Is(err, exec.ErrNotFound) {
			continue
		}
		if script := removal(saved); script != "" {
			_, err = process.Output(ctx, strings.NewReader(script), program+"-restore", "--wait", "--noflush")
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// removal turns the output of iptables-save into a script that deletes a
// node's chains and the jumps to them, and touches no other rule.
func removal(saved string) string {
	var script, chains, jumps []string
	table := ""
	for line := range strings.SplitSeq(saved, "\n") {
		words := strings.Fields(line)
		switch {
		case len(words) == 0:
		case line[0] == '*':
			table, chains, jumps = line, nil, nil
		case line[0] == ':' && isNodeChain(words[0][1:]):
			chains = append(chains, words[0][1:])
		case words[0] == "-A" && len(words) >= 4 && !isNodeChain(words[1]):
			// A jump to a chain has no options, so it ends the line, after any comment.
			if verb, target := words[len(words)-2], words[len(words)-1]; (verb == "-j" || verb == "-g") && slices.Contains(chains, target) {
				jumps = append(jumps, "-D"+strings.TrimPrefix(strings.TrimSpace(line), "-A"))
			}
		case words[0] == "COMMIT" && len(chains) > 0:
			script = append(script, table)
			for _, chain := range chains {
				script = append(script, ":"+chain+" - [0:0]") // empties it
			}
			script = append(script, jumps...)
			for _, chain := range chains {
				script = append(script, "-X "+chain)
			}
			script = append(script, "COMMIT\n")
		}
	}
	return strings.Join(script, "\n")
}

func isNodeChain(name string) bool {
	return slices.ContainsFunc(nodeChains, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}
