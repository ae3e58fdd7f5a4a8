package nodeinfo

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/hostaddr"
)

// Module provides this host's Description.
var Module = fx.Module("nodeinfo", fx.Provide(Describe))

// Describe returns what this host says about itself. Without node-ip it takes the
// addresses of flannel-iface, or else of the default routes, so a new lease shows at the next start.
func Describe(cfg *config.Config) (Description, error) {
	d := Description{
		Name:        cfg.NodeName,
		InternalIPs: distinct(cfg.NodeIP),
		ExternalIPs: distinct(cfg.NodeExternalIP),
		InternalDNS: canonicalNames(cfg.NodeInternalDNS),
		ExternalDNS: canonicalNames(cfg.NodeExternalDNS),
		TunnelOnly:  cfg.DisableKubelet,
		Autonomous:  cfg.NodeAutonomy && cfg.Role == config.RoleAgent && !cfg.DisableKubelet && !cfg.Attached(),
	}
	d.ExternalCloud = cmdline.Parse(cfg.KubeletArg).Value("cloud-provider") == "external"
	if cfg.FlannelIface != "" && !cfg.Attached() {
		ips, err := hostaddr.OfInterface(cfg.FlannelIface)
		if err != nil {
			return Description{}, fmt.Errorf("flannel-iface: %w", err)
		}
		elsewhere := func(ip netip.Addr) bool { return hostaddr.InterfaceOf(ip) != cfg.FlannelIface }
		if len(d.InternalIPs) == 0 {
			d.InternalIPs = ips
		} else if slices.ContainsFunc(d.InternalIPs, elsewhere) {
			d.PodTrafficIPs = ips
		}
	}
	if len(d.InternalIPs) == 0 {
		d.InternalIPs = hostaddr.Default()
	}
	// Empty values must read [] and {}, not null.
	args, env := append([]string{}, cfg.EffectiveArgs()...), cfg.EffectiveEnv()
	if env == nil {
		env = map[string]string{}
	}
	var err error
	d.Annotations = map[string]string{}
	if d.Annotations[AnnotationArgs], err = annotation("arguments", args); err != nil {
		return Description{}, err
	}
	if d.Annotations[AnnotationEnv], err = annotation("POSTERN_* variables", env); err != nil {
		return Description{}, err
	}
	return d, d.Validate()
}

func annotation[T []string | map[string]string](what string, value T) (string, error) {
	text, err := json.Marshal(value)
	if err != nil {
		return "", err
	}
	if len(text) > MaxAnnotationBytes {
		return "", fmt.Errorf("this node's %s take %d bytes, and its Node can record %d: shorten the longest lists", what, len(text), MaxAnnotationBytes)
	}
	return string(text), nil
}
