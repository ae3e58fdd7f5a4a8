//go:build linux

package operate

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func checkNetworkPolicies(t *testing.T, server *lab.Server) {
	flagged := func(want bool) {
		t.Helper()
		lab.Eventually(t, fmt.Sprint("status to flag the policy: ", want), func() error {
			if status := server.Host.Postern(t, "status").Stdout; strings.Contains(status, "not enforced: default/deny-all;") != want {
				return errors.New(status)
			}
			return nil
		})
	}
	server.Apply(t, "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny-all}, spec: {podSelector: {}}}")
	flagged(true)
	server.WaitKubectl(t, "NotEnforced", "events", "--for=networkpolicy/deny-all", "--types=Warning")
	server.Apply(t, `{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: firewall}, spec: {selector: {matchLabels: {a: b}},
template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: lab.test/kube-router:v2}]}}}}`)
	flagged(false)
	server.Kubectl(t, "delete", "daemonset", "firewall").OK(t)
	flagged(true)
	server.Kubectl(t, "annotate", "networkpolicy", "deny-all", "postern.io/network-policy=unenforced").OK(t)
	flagged(false)
}
