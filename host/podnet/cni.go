package podnet

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"os"

	"github.com/postern-project/postern/host/atomicfile"
)

// Plugins are the CNI programs that a node needs. The runtime itself calls loopback.
var Plugins = []string{"bridge", "host-local", "portmap", "loopback"}

// bandwidthPlugin applies a pod's kubernetes.io/ingress-bandwidth and egress-bandwidth. It is
// used where it is installed: naming one that is missing would keep every pod from starting.
const bandwidthPlugin = "bandwidth"

type confList struct {
	CNIVersion string   `json:"cniVersion"`
	Name       string   `json:"name"`
	Plugins    []plugin `json:"plugins"`
}

type plugin struct {
	Type             string          `json:"type"`
	Bridge           string          `json:"bridge,omitempty"`
	IsDefaultGateway bool            `json:"isDefaultGateway,omitempty"`
	ForceAddress     bool            `json:"forceAddress,omitempty"`
	HairpinMode      bool            `json:"hairpinMode,omitempty"`
	MTU              int             `json:"mtu,omitempty"`
	IPAM             *ipam           `json:"ipam,omitempty"`
	Capabilities     map[string]bool `json:"capabilities,omitempty"`
}

type ipam struct {
	Type    string      `json:"type"`
	DataDir string      `json:"dataDir"`
	Ranges  [][]ipRange `json:"ranges"`
}

type ipRange struct {
	Subnet  netip.Prefix `json:"subnet"`
	Gateway netip.Addr   `json:"gateway"`
}

// writeCNI leaves an unchanged file alone, since the runtime reloads at each write.
func writeCNI(file, leaseDir string, cidrs []netip.Prefix, mtu int, withBandwidth bool) error {
	addresses := &ipam{Type: "host-local", DataDir: leaseDir}
	for _, cidr := range cidrs {
		addresses.Ranges = append(addresses.Ranges, []ipRange{{Subnet: cidr, Gateway: gateway(cidr)}})
	}
	list := confList{
		// The newest version that the plugins of every supported distribution speak.
		CNIVersion: "0.4.0",
		Name:       "postern",
		Plugins: []plugin{
			// ForceAddress lets a Node that was deleted and came back take its new CIDR.
			{Type: "bridge", Bridge: BridgeName, IsDefaultGateway: true, ForceAddress: true, HairpinMode: true, MTU: mtu, IPAM: addresses},
			{Type: "portmap", Capabilities: map[string]bool{"portMappings": true}},
		},
	}
	if withBandwidth {
		list.Plugins = append(list.Plugins, plugin{Type: bandwidthPlugin, Capabilities: map[string]bool{"bandwidth": true}})
	}
	text, err := json.MarshalIndent(list, "", "  ")
	if err != nil {
		return err
	}
	if old, _ := os.ReadFile(file); bytes.Equal(old, text) {
		return nil
	}
	return atomicfile.Write(file, text, 0o644)
}
