//go:build linux

package routing_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
	"github.com/postern-project/postern/sdk"
)

const accessLog = "/var/log/postern/access.log"

func TestFailuresExplainThemselves(t *testing.T) {
	t.Parallel()
	s := startSite(t, "--access-log="+accessLog)
	t.Run("explain shows a working route", s.explainsARoute)
	t.Run("connections and the access log follow a stream", s.followsAStream)
	t.Run("only the server's user can open the egress socket", s.socketIsPrivate)
	t.Run("the public port proxies for nobody", s.publicPortIsNoProxy)

	t.Run("400 for a bad target", func(t *testing.T) {
		s.bothName(t, proxy("pods", "web", 99999), "pod/default/web:99999", egress.HopRequest, "400 Bad Request", "no port from 1 to 65535")
	})
	t.Run("403 from an agent", func(t *testing.T) {
		s.CreatePod(t, s.a, "host", onHostNetwork(9100))
		s.awaitRoute(t, "default/host")
		s.bothName(t, proxy("pods", "host", 22), "pod/default/host:22", egress.HopAgent, "403 Forbidden", "agent a refused "+s.a.Address(22), "egress-allow")
	})
	t.Run("502 where nothing listens", func(t *testing.T) {
		s.bothName(t, proxy("pods", "web", 81), "pod/default/web:81", egress.HopAgentToDest, "502 Bad Gateway", "agent a could not dial", "pod default/web", "connection refused")
	})
	t.Run("502 for a webhook without endpoints", func(t *testing.T) {
		s.StandInService(t, "hook", 443, 8443)
		s.Apply(t, webhook)
		create := []string{"create", "configmap", "guarded", "--dry-run=server"}
		lab.Eventually(t, "the webhook is in force", func() error { return lacks(s.Kubectl(t, create...).Stderr, "proxy error") })
		s.bothName(t, create, "svc/default/hook:443", egress.HopIndex, "502 Bad Gateway", "service default/hook has no ready endpoint")
	})
	t.Run("403 from a policy", func(t *testing.T) {
		module := s.Host.WriteFile(t, "/etc/postern/plugins/freeze.wasm", string(wasmtest.Answering(sdk.Deny("change freeze")).Binary()))
		lab.Eventually(t, "the policy is in force", func() error { return lacks(s.explain(t, "node/a").Stdout, "freeze") })
		s.bothName(t, proxy("pods", "web", lab.PodPort), "pod/default/web:8080", egress.HopPolicy, "403 Forbidden", "policy freeze denied", "change freeze")
		must(t, os.Remove(s.Host.Path(module)))
		s.WaitLog(t, "Policy removed")
	})
	t.Run("503 from a policy that is missing", func(t *testing.T) {
		s.reload(t, podMode+"policies: {guard: {mode: enforce}}")
		defer s.reload(t, podMode)
		s.bothName(t, proxy("pods", "web", lab.PodPort), "pod/default/web:8080", egress.HopPolicy, "503 Service Unavailable", "policy guard failed")
	})
	// These two mostly wait, and run last.
	t.Run("504 where packets vanish", func(t *testing.T) {
		t.Parallel()
		pod := s.CreatePod(t, s.a, "walled", withIPs("172.20.0.9"))
		pod.Status.PodIP, pod.Status.PodIPs = lab.Blackhole.String(), nil
		s.setStatus(t, pod)
		s.awaitRoute(t, lab.Blackhole.String())
		s.bothName(t, proxy("pods", "walled", 80), "pod/default/walled:80", egress.HopAgentToDest, "504 Gateway Timeout", "through agent a timed out")
	})
	t.Run("502 without an agent", func(t *testing.T) {
		t.Parallel()
		s.addPod(t, s.b, "stranded")
		s.agentB.Kill(t)
		s.awaitRoute(t, "default/stranded", "absent")
		s.bothName(t, []string{"logs", "stranded"}, "node/b", egress.HopServerToAgent, "502 Bad Gateway", "no agent is connected for node b")
		s.explain(t, "pod/default/stranded:8080").Fails(t, "no agent is connected for node b", "b: not connected")
	})
}

// bothName checks that kubectl, explain and connections give one cause.
func (s site) bothName(t *testing.T, kubectl []string, target string, hop egress.Hop, cause ...string) {
	t.Helper()
	explain := s.Host.Start(t, lab.Postern.Path(t), "explain", target, "--dial", "--data-dir="+s.Host.DataDir)
	s.Kubectl(t, kubectl...).Fails(t, cause...)
	if code := explain.Wait(t); code != 1 {
		t.Errorf("explain exited with %d, want 1", code)
	}
	contains(t, explain.Log().String(), append(cause, "Failed at  "+string(hop)+"\n")...)
	contains(t, s.Host.Postern(t, "connections").OK(t), cause...)
}

const webhook = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hook}
webhooks:
- name: hook.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: default, name: hook}}
  matchConditions: [{name: guarded, expression: "object.metadata.name == 'guarded'"}]
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
`

func (s site) explainsARoute(t *testing.T) {
	ip := s.StandInService(t, "web", 80, lab.PodPort, s.web).Spec.ClusterIP
	s.awaitRoute(t, ip+":80", "service", "default/web", "1 of 1 endpoints ready")
	s.awaitRoute(t, s.web.Status.PodIP, "pod", "default/web", " a ", "connected")
	told := s.explain(t, "svc/default/web").OK(t)
	contains(t, told, "svc/default/web is "+ip+":80", "builtin/pod -> pass", "pod default/web on node a", "builtin/pod -> tunnel a",
		"a: connected for", "round trip", "route: tunnel to a (not tried")
	if lines := s.Log().Lines("egress proxy dialing"); len(lines) > 0 {
		t.Errorf("explain dialled without --dial: %q", lines)
	}
	e := decode[egress.Explanation](t, s.explain(t, "pod/default/web:8080", "--dial", "-o", "json").OK(t))
	if e.Failure != nil || e.Route.Agent != "a" || len(e.Steps) != 1 || e.Steps[0].Answers[0].Seconds <= 0 || e.Steps[0].Dials[0].Seconds <= 0 {
		t.Errorf("explain --dial gave %+v", e)
	}
	onB := decode[[]egress.ListedRoute](t, s.Host.Postern(t, "routes", "--node=b", "--kind=node", "-o", "json").OK(t))
	if len(onB) != 2 || onB[0].Address != s.b.IP.String() || onB[1].Address != "b" {
		t.Errorf("the routes of node b are %+v", onB)
	}
	s.explain(t, "pod/default/nobody:80").Fails(t, "there is no pod default/nobody")
	s.explain(t).Fails(t, "give one target")
	s.Host.Postern(t, "routes", "--kind=pods").Fails(t, "pod-cidr")
}

func (s site) followsAStream(t *testing.T) {
	echo := at(s.web.Status.PodIP, 7000)
	go traffic.Serve(s.a.Listen(t, echo))
	stream, err := traffic.Route{Socket: s.EgressSocket(), Target: echo}.Open(traffic.Echo)
	must(t, err)
	must(t, traffic.Ping(stream, make([]byte, 99)))
	lab.Eventually(t, "the stream is listed with its bytes", func() error {
		open := s.connections(t).Open
		if !slices.ContainsFunc(open, func(r egress.Record) bool { return r.Target == echo && r.BytesUp == 100 && r.BytesDown == 100 }) {
			return fmt.Errorf("open are %+v", open)
		}
		return nil
	})
	contains(t, s.Host.Postern(t, "connections").OK(t), echo, "pod/default/web", "tunnel to a", "100B")

	watch := s.Host.Start(t, lab.Postern.Path(t), "connections", "--watch", "--data-dir="+s.Host.DataDir)
	watch.WaitLog(t, "open", echo, "tunnel to a")
	must(t, stream.Close())
	watch.WaitLog(t, "closed", echo, "100B up")
	logged := s.awaitAccessLine(t, echo)
	if logged.Status != 200 || logged.Agent != "a" || logged.Pod != "default/web" || logged.BytesDown != 100 || logged.DurationSeconds <= 0 {
		t.Errorf("the access log has %+v", logged)
	}

	file := s.Host.Path(accessLog)
	must(t, os.Rename(file, filepath.Join(filepath.Dir(file), "rotated")))
	s.reload(t, podMode)
	s.expect(t, "nonsense", "400")
	watch.WaitLog(t, "failed", "nonsense", "400 Bad Request")
	if logged := s.awaitAccessLine(t, "nonsense"); logged.Failure == nil || logged.Failure.Reason != egress.ReasonBadTarget {
		t.Errorf("the access log has %+v", logged)
	}
	if watch.Signal(t, syscall.SIGINT); watch.Wait(t) != 0 {
		t.Errorf("an interrupted watch failed: %s", watch.Log())
	}
}

// awaitAccessLine expects the log to hold that one line.
func (s site) awaitAccessLine(t *testing.T, target string) egress.Record {
	t.Helper()
	var text []byte
	lab.Eventually(t, "the access log names "+target, func() (err error) {
		if text, err = os.ReadFile(s.Host.Path(accessLog)); err != nil {
			return err
		}
		return lacks(string(text), target, "\n")
	})
	if lines := strings.Count(string(text), "\n"); lines != 1 {
		t.Fatalf("the access log has %d lines:\n%s", lines, text)
	}
	return decode[egress.Record](t, string(text))
}
