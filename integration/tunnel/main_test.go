//go:build linux

// Package tunnel_test puts the tunnel of the built postern under faults and load.
package tunnel_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	targetPort     = 7000
	metricsAddress = "127.0.0.1:9090"
)

// quietArgs leave out the debug log, which has lines for each connection.
var quietArgs = []string{"--debug=false", "--metrics-address=" + metricsAddress, "--enable-pprof"}

// One server serves all the tests, and each has nodes of its own.
func TestTunnel(t *testing.T) {
	c := &cluster{Lab: lab.New(t)}
	c.server = c.Host(t, "server").StartServer(t,
		append(quietArgs, "--egress-selector-mode=pod", "--disable-agent", "--disable-scheduler", "--disable-controller-manager")...)

	// These count what the server holds, so nothing may run beside them.
	t.Run("StalledStreamsHoldUpNoOtherAndMemoryStaysFlat", c.stalledStreams)
	t.Run("TenThousandStreamsLeaveNothingBehind", c.manyStreams)

	var running sync.WaitGroup
	for name, test := range map[string]func(*testing.T){
		"HangingDialGets504AndDelaysNoOther":            c.hangingDial,
		"AgentKilledMidDialGivesAPromptError":           c.killedMidDial,
		"DeadLinkIsNoticedAndStreamsOutliveIt":          c.deadLink,
		"StreamsOutliveANewNATAddress":                  c.newNATAddress,
		"StreamsAreCutAfterTheResumeTimeout":            c.resumeTimeout,
		"SlowLinkIsNotTakenForDead":                     c.slowLink,
		"DialWaitsOutAnAgentRestart":                    c.agentRestart,
		"SIGTERMLetsAStreamFinish":                      c.drain,
		"LosingOneEndpointsNodeFailsNoDial":             c.lostEndpoint,
		"BytesArriveWholeForOverAMinuteAt50ms":          c.longStreams,
		"AgentBehindAnHTTPProxyJoinsAndCarriesBulk":     c.httpProxy,
		"BulkStaysOnTheSessionIfNoOtherConnectionOpens": c.noSecondConnection,
	} {
		// They mostly wait, so they are not held to -parallel, which is the number of processors.
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
	t.Run("StoppingServerLetsAStreamFinish", c.serverStop)
}

type cluster struct {
	*lab.Lab
	server *lab.Server
}

// edge is a cut-off node with one pod, which is a traffic target.
type edge struct {
	*lab.Host
	traffic.Route
	agent *lab.Agent
	pod   *corev1.Pod
}

// addEdge calls each prepare before it starts the agent.
func (c *cluster) addEdge(t *testing.T, name string, prepare ...func(*lab.Host)) *edge {
	t.Helper()
	e := &edge{Host: c.Host(t, name)}
	e.CutOff(t)
	for _, each := range prepare {
		each(e.Host)
	}
	c.server.StandInNode(t, e.Host)
	e.pod = c.server.CreatePod(t, e.Host, name)
	e.Route = traffic.Route{Socket: c.server.EgressSocket()}
	e.Route = e.port(targetPort)
	go traffic.Serve(e.Listen(t, e.Target))
	e.agent = e.StartAgent(t, c.server, append(quietArgs, "--disable-kubelet")...)
	e.agent.WaitReady(t)
	lab.Eventually(t, "a route to the pod", e.Try)
	return e
}

// port is the route to another port of the pod.
func (e *edge) port(port int) traffic.Route {
	return traffic.Route{Socket: e.Socket, Target: net.JoinHostPort(e.pod.Status.PodIP, fmt.Sprint(port))}
}

// blackHole is the route to a port of the pod at which dials hang, and a wait for the agent's next dial to it.
// The port has a listener whose queue is full, so the kernel drops what else arrives.
func (e *edge) blackHole(t *testing.T) (route traffic.Route, awaitDial func()) {
	t.Helper()
	route = e.port(targetPort + 1)
	raw, err := e.Listen(t, route.Target).(*net.TCPListener).SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { must(t, syscall.Listen(int(fd), 0)) }))
	filler, err := e.DialContext(t.Context(), "tcp", route.Target)
	must(t, err)
	t.Cleanup(func() { filler.Close() })
	return route, func() {
		// The first repeat of the SYN shows that the dial has been hanging for a while.
		repeated := regexp.MustCompile(fmt.Sprintf(`:%04X 02 \S+ \S+ 0000000[1-9]`, targetPort+1))
		lab.Eventually(t, "the agent's dial to hang", func() error {
			sockets, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/tcp", e.agent.PID()))
			if err == nil && !repeated.Match(sockets) {
				err = errors.New("no socket has repeated its SYN")
			}
			return err
		})
	}
}

func open(t *testing.T, route traffic.Route, op traffic.Op) *net.UnixConn {
	t.Helper()
	conn, err := route.Open(op)
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// refused returns nil if err is that status, with those words in its line.
func refused(err error, code int, words string) error {
	if refusal, ok := errors.AsType[*traffic.Refusal](err); !ok || refusal.Code != code || !strings.Contains(refusal.Status, words) {
		return fmt.Errorf("want %d with %q, got: %w", code, words, err)
	}
	return nil
}

func metric(t *testing.T, h *lab.Host, series string) float64 {
	t.Helper()
	page, err := h.Get("http://" + metricsAddress + "/metrics")
	must(t, err)
	value, err := traffic.Sample(page, series)
	must(t, err)
	return value
}
