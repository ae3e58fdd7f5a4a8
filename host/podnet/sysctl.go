package podnet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const sysctlNet = "/proc/sys/net"

// Forward makes the kernel route packets of one family, and show bridged ones
// to iptables, without which a pod cannot reach a Service on its own node.
// Every CNI needs both. They are left on afterwards: others may rely on them.
func Forward(ipv6 bool) error {
	if !ipv6 {
		return errors.Join(setSysctl("ipv4/ip_forward", "1"), setSysctl("bridge/bridge-nf-call-iptables", "1"))
	}
	if readSysctl("ipv6/conf/all/forwarding") != "1" {
		// A router ignores advertisements unless accept_ra is 2, and would lose its default route.
		links, _ := os.ReadDir(filepath.Join(sysctlNet, "ipv6/conf"))
		for _, link := range links {
			key := filepath.Join("ipv6/conf", link.Name(), "accept_ra")
			if _, err := os.Stat(filepath.Join("/sys/class/net", link.Name(), "brport")); err == nil || link.Name() == BridgeName {
				continue // a pod must not be able to advertise routes
			}
			if link.Name() != "default" && link.Name() != "all" && readSysctl(key) == "1" {
				_ = setSysctl(key, "2") // the link may just have gone
			}
		}
	}
	return errors.Join(setSysctl("ipv6/conf/all/forwarding", "1"), setSysctl("bridge/bridge-nf-call-ip6tables", "1"))
}

func readSysctl(key string) string {
	text, _ := os.ReadFile(filepath.Join(sysctlNet, key))
	return strings.TrimSpace(string(text))
}

func setSysctl(key, value string) error {
	if readSysctl(key) == value {
		return nil
	}
	if err := os.WriteFile(filepath.Join(sysctlNet, key), []byte(value), 0o644); err != nil {
		return fmt.Errorf("set net.%s to %s: %w", strings.ReplaceAll(key, "/", "."), value, err)
	}
	return nil
}
