//go:build linux

package routing_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const podMode = "egress-selector-mode: pod\n"

// A site is an agentless server in pod mode, and two nodes that are cut off from it.
type site struct {
	cluster

	a, b   *lab.Host
	agentB *lab.Agent
	web    *corev1.Pod // on a
}

func startSite(t *testing.T, args ...string) site {
	t.Helper()
	s := site{cluster: startCluster(t, podMode, append(args, "--disable-agent", anyKubelet)...)}
	s.a, s.b = s.lab.Host(t, "a"), s.lab.Host(t, "b")
	s.a.CutOff(t, s.Host)
	s.b.CutOff(t, s.Host)
	s.join(t, s.a)
	s.agentB = s.join(t, s.b)
	s.web = s.addPod(t, s.a, "web")
	return s
}

func TestRoutesFollowTheCluster(t *testing.T) {
	t.Parallel()
	s := startSite(t)
	t.Run("an IP goes to the pod that took it from a finished one", s.reusedIP)
	t.Run("a terminating pod keeps its IP", s.terminatingPod)
	t.Run("a pod outside its node's CIDR goes to that node", s.podOutsideItsCIDR)
	t.Run("a Service goes on to its next endpoint", s.nextEndpoint)
	t.Run("a refusal fails one stream only", s.refusalFailsOneStream)
	t.Run("a shared IP is ambiguous, but each kubelet is reached", s.sharedIP)
	t.Run("the first connection after a restart is tunnelled", s.firstConnection)
	t.Run("an index that cannot sync gives 503 and no guess", s.neverSynced)
}

func (s site) reusedIP(t *testing.T) {
	job := s.addPod(t, s.a, "job")
	ip := job.Status.PodIP
	s.expect(t, at(ip, lab.PodPort), "job")
	job.Status.Phase = corev1.PodSucceeded
	s.setStatus(t, job)
	s.WaitLog(t, "removing Node a Pod IP "+ip)
	s.expect(t, at(ip, lab.PodPort), "502", "no known pod")

	s.addPod(t, s.b, "heir", withIPs(ip))
	s.deletePod(t, "job")
	lab.Eventually(t, "the server forgets the job", func() error { return lacks(s.explain(t, "pod/default/job:80").Stderr, "there is no pod") })
	contains(t, s.Kubectl(t, proxy("pods", "heir", lab.PodPort)...).OK(t), "heir")
}

func (s site) terminatingPod(t *testing.T) {
	pod := s.addPod(t, s.a, "leaving", func(p *corev1.Pod) { p.Finalizers = []string{"example.com/hold"} })
	s.deletePod(t, "leaving")
	s.awaitRoute(t, "default/leaving", "terminating")
	s.expect(t, at(pod.Status.PodIP, lab.PodPort), "leaving")
}

func (s site) podOutsideItsCIDR(t *testing.T) {
	for name, ip := range map[string]string{"in-the-neighbours": inPodCIDR(s.a, 77), "in-none": "172.20.0.5"} {
		s.addPod(t, s.b, name, withIPs(ip))
		s.WaitKubectl(t, name, proxy("pods", name, lab.PodPort)...)
		s.WaitLog(t, "dialing "+at(ip, lab.PodPort)+" via Session to b")
	}
}

func (s site) nextEndpoint(t *testing.T) {
	deaf := s.CreatePod(t, s.b, "deaf")
	service := at(s.StandInService(t, "half", 80, lab.PodPort, deaf, s.web).Spec.ClusterIP, 80)
	s.awaitRoute(t, "default/half", "2 of 2")
	s.awaitRoute(t, "default/deaf")
	for range 40 {
		s.expect(t, service, "web")
	}
	s.WaitLog(t, "dialing "+at(deaf.Status.PodIP, lab.PodPort)+" via Session to b")
}

func (s site) refusalFailsOneStream(t *testing.T) {
	echo := at(s.web.Status.PodIP, 7000)
	go traffic.Serve(s.a.Listen(t, echo))
	stream, err := traffic.Route{Socket: s.EgressSocket(), Target: echo}.Open(traffic.Echo)
	must(t, err)
	defer stream.Close()
	s.witness(t, s.a, 2222)
	s.expect(t, s.a.Address(2222), "403 Forbidden: agent a refused "+s.a.Address(2222), "egress-allow")
	must(t, traffic.Ping(stream, []byte("still here")))
	s.expect(t, at(s.web.Status.PodIP, lab.PodPort), "web")
}

func (s site) sharedIP(t *testing.T) {
	const shared = "192.168.1.10"
	s.twins(t, shared)
	s.WaitLog(t, "level=WARN", "share an address", shared, "east, west")
	s.expect(t, at(shared, 10250), "502", "ambiguous", "east, west")
	for _, name := range []string{"east", "west"} {
		s.WaitKubectl(t, "kubelet of "+name, "logs", "in-"+name)
		s.WaitKubectl(t, "kubelet of "+name, "get", "--raw", "/api/v1/nodes/"+name+"/proxy/")
		s.awaitRoute(t, name, "alias")
		contains(t, s.explain(t, "node/"+name, "--dial").OK(t), "tunnel to "+name)
	}
	contains(t, s.Host.Postern(t, "status").OK(t), "ambiguous", shared)
	s.awaitRoute(t, shared, "west", "ambiguous")
	for _, name := range []string{"east", "west"} {
		contains(t, s.explain(t, name+":10250", "--dial").OK(t), "tunnel to "+name)
	}
	s.Kubectl(t, "delete", "node", "east").OK(t)
	lab.Eventually(t, "the alias goes", func() error { return lacks(s.explain(t, "node/west").Stdout, "node/west is "+shared) })
	s.WaitKubectl(t, "kubelet of west", "logs", "in-west")
}

// guessable is a pod that only a synced index tells from an outside address. The
// server has a route to a decoy at that address.
func (s site) guessable(t *testing.T, name, ip string) (address string) {
	t.Helper()
	s.addPod(t, s.a, name, withIPs(ip))
	s.lab.Hub.AddAddress(t, ip)
	address = at(ip, lab.PodPort)
	s.lab.Hub.Serve(t, address, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "the decoy") }))
	return address
}

func (s site) firstConnection(t *testing.T) {
	address := s.guessable(t, "older", "172.20.0.6")
	s.awaitLabel(t, "a", "true")
	s.Restart(t)
	// From the moment that the socket is there, which is before the API server is.
	lab.Eventually(t, "a connection is made", func() error {
		page, err := s.fetch(address)
		refusal, refused := errors.AsType[*traffic.Refusal](err)
		switch {
		case err == nil && page != "older":
			t.Fatalf("the first connection reached %s", page)
		case refused && lacks(refusal.Status, "503", "not ready") != nil && lacks(refusal.Status, "502", "no agent") != nil:
			t.Fatalf("before the first connection: %v", err)
		}
		return err
	})
	if direct := s.Log().Lines("dialing", address, "directly"); len(direct) > 0 {
		t.Errorf("the pod was dialled on a guess: %q", direct)
	}
	s.WaitLog(t, "dialing "+address+" via Session to a")
}

func (s site) neverSynced(t *testing.T) {
	address := s.guessable(t, "unlisted", "172.20.0.7")
	s.Restart(t, "--kube-apiserver-arg=runtime-config=discovery.k8s.io/v1=false")
	cause := []string{"503 Service Unavailable", "the route index has not synced"}
	api := s.Host.Cluster(s.Kubeconfig) // which does not wait for the server to be ready
	lab.Eventually(t, "kubectl names the cause", func() error {
		return lacks(api.Kubectl(t, proxy("pods", "unlisted", lab.PodPort)...).Output(), cause...)
	})
	s.explain(t, address).Fails(t, cause...)
	s.WaitLog(t, "level=ERROR", "EndpointSlice")
	s.explain(t, "pod/default/unlisted:8080", "--dial").Fails(t, cause...)
	if lines := s.Log().Lines("egress proxy dialing"); len(lines) > 0 {
		t.Errorf("dialled without an index: %q", lines)
	}
}
