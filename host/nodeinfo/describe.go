package nodeinfo

import (
	"encoding/json"
	"fmt"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
)

// Module provides this host's Description.
var Module = fx.Module("nodeinfo", fx.Provide(Describe))

// Describe returns what this host says about itself. Without node-ip it finds
// the addresses of the default routes, so a new lease shows at the next start.
func Describe(cfg *config.Config) (Description, error) {
	d := Description{
		Name:        cfg.NodeName,
		InternalIPs: distinct(cfg.NodeIP),
		ExternalIPs: distinct(cfg.NodeExternalIP),
		InternalDNS: canonicalNames(cfg.NodeInternalDNS),
		ExternalDNS: canonicalNames(cfg.NodeExternalDNS),
		TunnelOnly:  cfg.DisableKubelet,
	}
	if len(d.InternalIPs) == 0 {
		d.InternalIPs = detectIPs()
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
