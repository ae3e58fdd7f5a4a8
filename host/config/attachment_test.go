package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestAttachedKeysAreCheckedAgainstEachOther(t *testing.T) {
	const attached, agent = "--kubeconfig=in-cluster ", "--server=https://192.0.2.10:9345 "
	for line, want := range map[string]string{
		attached + "--tls-cert-file=a":             "set both tls-cert-file and tls-key-file",
		attached + "--cluster-reset":               "no datastore to reset",
		attached + "--agent-service-account=agent": "not NAMESPACE/NAME",
		attached + "--egress-relay-selector=a==,(": "not a label selector",
		attached + "--etcd-snapshot-compress":      "runs only the tunnels",
		attached + "--server-ca-file=a":            "only an agent uses it",
		attached + "--egress-client-name=a":        "until egress-listen is set",
		attached + agent:                           "must prove its node",
		"--egress-listen=:8131":                    "kubeconfig is not set",
	} {
		role := RoleServer
		if strings.Contains(line, agent) {
			role = RoleAgent
		}
		cfg, err := Parse(role, strings.Fields(line)...)
		have := fmt.Sprint(err)
		if err == nil {
			have = strings.Join(cfg.Warnings, "\n")
		}
		if !strings.Contains(have, want) {
			t.Errorf("%s: have %q, want %q", line, have, want)
		}
	}
}

func TestAnAttachedClustersNetworksAreNotGuessed(t *testing.T) {
	cfg, err := Parse(RoleServer, "--kubeconfig=in-cluster", "--service-cidr=10.96.0.0/12")
	if err != nil || len(cfg.ClusterCIDR) != 0 || len(cfg.ServiceCIDR) != 1 || len(cfg.Warnings) != 0 {
		t.Errorf("have %+v, %v", cfg, err)
	}
}

func TestABareHostMeansAnAttachedServersPort(t *testing.T) {
	for server, want := range map[string]string{"example.com": "https://example.com:9345", "example.com:6443": "https://example.com:6443"} {
		if cfg, err := Parse(RoleAgent, "--kubeconfig=in-cluster", "--token=t", "--server="+server); err != nil || cfg.Server != want {
			t.Errorf("%s: have %+v, %v", server, cfg, err)
		}
	}
}
