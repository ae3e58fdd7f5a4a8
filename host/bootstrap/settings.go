package bootstrap

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/config"
)

// ModeKey is the one setting that can change while a server runs.
const ModeKey = "egress-selector-mode"

// Settings are the configuration keys on which all servers must agree, with their values as text.
type Settings map[string]string

// SettingsOf picks them out of a configuration.
func SettingsOf(cfg *config.Config) Settings {
	return Settings{
		ModeKey:               fmt.Sprint(cfg.EgressSelectorMode),
		"cluster-cidr":        commas(cfg.ClusterCIDR),
		"service-cidr":        commas(cfg.ServiceCIDR),
		"cluster-dns":         commas(cfg.ClusterDNS),
		"cluster-domain":      cfg.ClusterDomain,
		"flannel-backend":     cfg.FlannelBackend,
		"flannel-external-ip": fmt.Sprint(cfg.FlannelExternalIP),
	}
}

func commas[T fmt.Stringer](list []T) string {
	texts := make([]string, len(list))
	for i, v := range list {
		texts[i] = v.String()
	}
	return strings.Join(texts, ",")
}

// Differences describes each key whose value is another at where, or returns
// "". A key that only one side knows is skipped, so that releases can mix.
func (s Settings) Differences(other Settings, where string) string {
	var found []string
	for _, key := range slices.Sorted(maps.Keys(s)) {
		if theirs, ok := other[key]; ok && theirs != s[key] {
			found = append(found, fmt.Sprintf("%s is %q here but %q %s", key, s[key], theirs, where))
		}
	}
	return strings.Join(found, "; ")
}
