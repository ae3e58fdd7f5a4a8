package netpolicy

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestEnforcersAreKnownByTheirImages(t *testing.T) {
	for command, want := range map[string]bool{
		"docker.io/calico/node:v3.29.1":                              true,
		"mirror.test:5000/rancher/mirrored-calico-node":              true,
		"quay.io/cilium/cilium:v1.17.0@sha256:00":                    true,
		"registry.k8s.io/networking/kube-network-policies:v0.7.0":    true,
		"cloudnativelabs/kube-router --run-firewall=true":            true,
		"cloudnativelabs/kube-router --run-firewall=false":           false,
		"quay.io/cilium/tetragon:v1":                                 false,
		"docker.io/calico/node-driver-registrar:v3.29.1":             false,
		"cilium:5000/prometheus/node-exporter":                       false,
		"registry.test/tools/busybox:kube-router --run-firewall=any": false,
	} {
		words := strings.Fields(command)
		if got := enforces(corev1.Container{Image: words[0], Args: words[1:]}); got != want {
			t.Errorf("%s: got %t", command, got)
		}
	}
}
