package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"os"
	"syscall"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/hostaddr"
)

// firstStart holds the defaults that depend on how the machine was at its first start, and that must not change with
// it later. The zero value is right for a data directory that was used and has no record.
type firstStart struct {
	// IPv6 means that the default networks of pods and Services are IPv6.
	IPv6 bool `json:"ipv6,omitempty"`
	// NodeID is the suffix that with-node-id adds.
	NodeID string `json:"nodeID,omitempty"`
}

var (
	defaultIPv6Pods     = netip.MustParsePrefix("fd00:42::/56")
	defaultIPv6Services = netip.MustParsePrefix("fd00:43::/112")
)

func (c *Config) firstStartFile() string { return datadir.Dir(c.DataDir).Path("first-start.json") }

// RecordFirstStart stores the defaults that a later start must keep. Call it with the data directory locked.
func (c *Config) RecordFirstStart() error {
	if recorded, err := c.readFirstStart(); err != nil || recorded == c.first {
		return err
	}
	text, err := json.Marshal(c.first)
	if err != nil {
		return err
	}
	return atomicfile.Write(c.firstStartFile(), text, 0o644)
}

func (c *Config) readFirstStart() (first firstStart, err error) {
	text, err := os.ReadFile(c.firstStartFile())
	// A directory that this user cannot read is reported by whatever needs it.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOTDIR) {
		return first, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &first)
	}
	if err != nil {
		return first, fmt.Errorf("read %s: %w; restore it, or delete it and set the values that it held in the configuration", c.firstStartFile(), err)
	}
	return first, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// addNodeID never renames a node that has run: its pods, volumes and etcd member go by its name.
func (c *Config) addNodeID() {
	dir := datadir.Dir(c.DataDir)
	switch {
	case c.first.NodeID != "":
	case exists(dir.TLS()) || exists(dir.Path("agent", "cluster.json")):
		c.warnf("%s is ignored: this node has already run as %s, and keeps that name", c.given["with-node-id"].At.about("with-node-id"), c.NodeName)
		return
	default:
		c.first.NodeID = fmt.Sprintf("%08x", rand.Uint32())
	}
	c.NodeName += "-" + c.first.NodeID
}

// defaultNetworks gives a network that is not set the family of the one that is, or else that of the node's first address.
func (c *Config) defaultNetworks() {
	pods, services := len(c.given["cluster-cidr"].Values) > 0, len(c.given["service-cidr"].Values) > 0
	ipv6 := pods && c.ClusterCIDR[0].Addr().Is6() || services && c.ServiceCIDR[0].Addr().Is6()
	if !pods && !services {
		if c.Role != RoleClient && !exists(datadir.Dir(c.DataDir).TLS()) {
			c.first.IPv6 = c.firstAddress().Is6()
		}
		ipv6 = c.first.IPv6
	}
	if ipv6 && !pods {
		c.ClusterCIDR = []netip.Prefix{defaultIPv6Pods}
	}
	if ipv6 && !services {
		c.ServiceCIDR = []netip.Prefix{defaultIPv6Services}
	}
}

func (c *Config) firstAddress() netip.Addr {
	if len(c.NodeIP) > 0 {
		return c.NodeIP[0]
	}
	if ips, err := hostaddr.OfInterface(c.FlannelIface); err == nil {
		return ips[0]
	}
	return hostaddr.Default()[0]
}
