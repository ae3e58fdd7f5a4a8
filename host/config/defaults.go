package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/postern-project/postern/host/datadir"
)

// SystemDataDir is root's default data-dir.
const SystemDataDir = "/var/lib/postern"

const (
	attachedSupervisorPort = 9345
	clusterDNSOffset       = 10
)

// fillDefaults sets the keys whose default depends on the host or on another key.
func (c *Config) fillDefaults() (err error) {
	if c.DataDir == "" {
		if c.DataDir, err = defaultDataDir(); err != nil {
			return err
		}
	}
	if c.first, err = c.readFirstStart(); err != nil {
		return err
	}
	if c.NodeName == "" {
		host, _ := os.Hostname()
		if c.NodeName, err = normalDNSName(host); err != nil && c.Role != RoleClient && !c.source.elsewhere {
			return fmt.Errorf("the host name %w; set node-name", err)
		}
	}
	if c.WithNodeID && !c.Attached() {
		c.addNodeID()
	}
	providers := datadir.Dir(c.DataDir).Path("credentialprovider")
	c.ImageCredentialProviderBinDir = cmp.Or(c.ImageCredentialProviderBinDir, filepath.Join(providers, "bin"))
	c.ImageCredentialProviderConfig = cmp.Or(c.ImageCredentialProviderConfig, filepath.Join(providers, "config.yaml"))
	if c.Role == RoleAgent {
		c.defaultToSupervisorPort()
		return nil
	}
	c.KubeControllerManagerArg = append(c.KubeControllerManagerArg, c.KubeControllerArg...)
	dir := datadir.Dir(c.DataDir)
	c.EgressSocket = cmp.Or(c.EgressSocket, dir.Path("server", "egress.sock"))
	c.EgressControlPlaneSocket = cmp.Or(c.EgressControlPlaneSocket, strings.TrimSuffix(c.EgressSocket, ".sock")+"-cp.sock")
	c.EtcdSnapshotDir = cmp.Or(c.EtcdSnapshotDir, dir.Snapshots())
	mode, port := ModeAgent, c.HTTPSListenPort
	if c.Attached() {
		mode, port = ModeCluster, attachedSupervisorPort
		c.forgetDefaultNetworks()
	} else {
		c.defaultNetworks()
	}
	c.EgressSelectorMode, c.SupervisorPort = cmp.Or(c.EgressSelectorMode, mode), cmp.Or(c.SupervisorPort, port)
	if len(c.ClusterDNS) == 0 {
		for _, network := range c.ServiceCIDR {
			addr := network.Addr()
			for range clusterDNSOffset {
				addr = addr.Next()
			}
			c.ClusterDNS = append(c.ClusterDNS, addr)
		}
	}
	return nil
}

func defaultDataDir() (string, error) {
	if os.Geteuid() == 0 {
		return SystemDataDir, nil
	}
	if dir := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "postern"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", errors.New("this user has no home directory; set data-dir")
	}
	return filepath.Abs(filepath.Join(home, ".local", "share", "postern"))
}
