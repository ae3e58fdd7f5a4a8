package controlplane

import (
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"time"

	"github.com/postern-project/postern/host/internal/retry"
)

func (c *ControlPlane) writeAdminKubeconfig() error {
	group, err := groupID(c.cfg.WriteKubeconfigGroup)
	if err != nil {
		return err
	}
	access := c.access(c.certs.admin)
	access.Address = c.ports.Local(c.ports.API).String()
	// The file's own mode says who may read it.
	err = os.MkdirAll(filepath.Dir(c.Kubeconfig()), 0o755)
	if err == nil {
		err = access.WriteEmbedded(c.Kubeconfig(), c.cfg.WriteKubeconfigMode)
	}
	if err != nil {
		return fmt.Errorf("%w; set write-kubeconfig to a path that this user can write", err)
	}
	if err := os.Chown(c.Kubeconfig(), -1, group); err != nil {
		return fmt.Errorf("write-kubeconfig-group: %w; name a group that this user is in", err)
	}
	return nil
}

// rewriteAdminKubeconfig keeps trying, since the next renewal would come only after the file's certificate has expired.
func (c *ControlPlane) rewriteAdminKubeconfig() {
	policy := retry.Policy{Pause: time.Second, MaxPause: time.Hour, Log: c.log, Warning: "Cannot put the renewed certificate in the admin kubeconfig; trying again"}
	_ = retry.Do(c.running, policy, c.writeAdminKubeconfig)
}

// groupID returns -1, which changes no owner, for no name.
func groupID(name string) (int, error) {
	if name == "" {
		return -1, nil
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("write-kubeconfig-group: /etc/group has no group %.40q; create it, or give its number", name)
	}
	return int(id), nil
}
