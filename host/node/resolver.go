//go:build linux

package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/internal/retry"
)

// resolverFiles are the host's own, then those in which local caching resolvers name their upstreams.
var resolverFiles = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf", "/run/dnsmasq/resolv.conf"}

// findResolver returns the resolver file for pods. A machine that has no name server yet,
// as when it boots before its router, gets one into that file as soon as there is one.
func (n *Node) findResolver(ctx context.Context, work *sync.WaitGroup) (string, error) {
	file, guessed, err := podResolver(resolverFiles, n.layout.etc("resolv.conf"), n.self.InternalIPs[0])
	if err == nil && guessed {
		n.log.Warn("This machine has no name server that a pod can reach, so pods will ask its own address for outside names; set resolv-conf to change that")
		work.Go(func() {
			if awaitNameServer(ctx, resolverFiles, file) == nil {
				n.log.Info("This machine now has a name server; pods that start from now on use it")
			}
		})
	}
	return file, err
}

func awaitNameServer(ctx context.Context, candidates []string, own string) error {
	return retry.Do(ctx, retry.Policy{Pause: 250 * time.Millisecond, MaxPause: 10 * time.Second}, func() error {
		for _, candidate := range candidates {
			text, _ := readResolverFile(candidate)
			if kept, usable, _ := withoutLocalServers(string(text)); usable > 0 {
				return atomicfile.Write(own, []byte(kept), 0o644)
			}
		}
		return errors.New("no name server")
	})
}

// podResolver returns a resolver file that works inside a pod, where a
// loopback name server is the pod itself and CoreDNS would ask itself for ever.
// If no candidate will do as it is, it writes one at own. With no name server at all, guessed is true and the file names the node.
func podResolver(candidates []string, own string, node netip.Addr) (file string, guessed bool, err error) {
	first := ""
	for i, candidate := range candidates {
		text, _ := readResolverFile(candidate)
		kept, usable, dropped := withoutLocalServers(string(text))
		switch {
		case usable > 0 && dropped == 0:
			return candidate, false, nil
		case usable > 0:
			return own, false, atomicfile.Write(own, []byte(kept), 0o644)
		case i == 0:
			first = kept
		}
	}
	return own, true, atomicfile.Write(own, fmt.Appendf(nil, "%snameserver %s\n", first, node), 0o644)
}

func withoutLocalServers(text string) (kept string, usable, dropped int) {
	var out strings.Builder
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "nameserver" {
			// A link-local IPv4 address is routed, and is what some clouds use.
			ip, err := netip.ParseAddr(words[1])
			if ip = ip.Unmap(); err != nil || !ip.IsGlobalUnicast() && (ip.Is6() || !ip.IsLinkLocalUnicast()) {
				dropped++
				continue
			}
			usable++
		}
		out.WriteString(strings.TrimRight(line, "\r\n") + "\n")
	}
	return out.String(), usable, dropped
}

// maxUserFileSize bounds a resolver file, or a kubelet's configuration, that the operator names.
const maxUserFileSize = 1 << 20

// readResolverFile takes any bytes in a comment, as the C library does.
func readResolverFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxUserFileSize+1))
	if len(text) > maxUserFileSize {
		return nil, fmt.Errorf("%s: larger than the limit of %d bytes", path, maxUserFileSize)
	}
	return text, err
}
