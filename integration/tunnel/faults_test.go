//go:build linux

package tunnel_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// ask sends a CONNECT, and returns where its answer will arrive.
func ask(t *testing.T, route traffic.Route) <-chan error {
	t.Helper()
	conn, err := route.Ask()
	must(t, err)
	answer := make(chan error, 1)
	go func() {
		defer conn.Close()
		answer <- traffic.Answer(conn)
	}()
	return answer
}

// within takes a limit between the right time and that of the next time-out, which a fault would run into.
func within(t *testing.T, limit time.Duration, since time.Time, what string) {
	t.Helper()
	took := time.Since(since).Round(time.Millisecond)
	if t.Logf("%s after %v", what, took); took > limit {
		t.Errorf("that is later than %v", limit)
	}
}

func (c *cluster) hangingDial(t *testing.T) {
	e := c.addEdge(t, "hanging")
	hole, awaitDial := e.blackHole(t)
	began := time.Now()
	var hanging []<-chan error
	for range 50 {
		hanging = append(hanging, ask(t, hole))
	}
	awaitDial()
	must(t, e.Try())
	if len(hanging[0]) > 0 {
		t.Error("another dial was answered only after the hanging ones")
	}
	for _, answer := range hanging {
		must(t, refused(<-answer, 504, "hanging"))
	}
	within(t, 12*time.Second, began, "all were answered")
}

func (c *cluster) killedMidDial(t *testing.T) {
	e := c.addEdge(t, "killed")
	hole, awaitDial := e.blackHole(t)
	answer := ask(t, hole)
	awaitDial()
	began := time.Now()
	e.agent.Kill(t)
	must(t, refused(<-answer, 502, "killed"))
	within(t, 3*time.Second, began, "the dial failed")
}

func (c *cluster) deadLink(t *testing.T) {
	e := c.addEdge(t, "dropped", modestLink(t))
	checkStreams := e.openBoth(t)
	log := e.agent.Log().FromNow()

	began := time.Now()
	heal := e.Partition(t, c.server.Host)
	c.server.WaitLog(t, "Tunnel agent disconnected", "dropped", "heartbeats")
	within(t, 22*time.Second, began, "the server noticed")
	log.Wait(t, "Tunnel to server closed", "heartbeats")
	within(t, 22*time.Second, began, "the agent noticed")
	must(t, refused(e.Try(), 502, "no agent"))
	// By now the agent's attempts have backed off as far as they go.
	log.Wait(t, "Cannot open a tunnel")

	began = time.Now()
	heal()
	log.Wait(t, "Tunnel to server open")
	within(t, 10*time.Second, began, "the agent was back")
	must(t, e.Try())
	checkStreams()
}

func (c *cluster) agentRestart(t *testing.T) {
	e := c.addEdge(t, "restarted")
	for name, stop := range map[string]func(){"SIGTERM": func() { e.agent.Stop(t) }, "SIGKILL": func() { e.agent.Kill(t) }} {
		log := c.server.Log().FromNow()
		stop()
		log.Wait(t, "Tunnel agent disconnected", "restarted")
		answer := ask(t, e.Route)
		select {
		case err := <-answer:
			t.Fatalf("after %s the dial did not wait: %v", name, err)
		case <-time.After(500 * time.Millisecond):
		}
		e.agent.Restart(t)
		if err := <-answer; err != nil {
			t.Fatalf("after %s: %v", name, err)
		}
	}
}

func (c *cluster) drain(t *testing.T) {
	e := c.addEdge(t, "drained")
	conn := open(t, e.Route, traffic.Echo)
	e.agent.Signal(t, syscall.SIGTERM)
	c.server.WaitLog(t, "Tunnel agent is draining", "drained")
	must(t, echoUntil(conn, 1, 64<<10, func(sent int64) bool { return sent > 2<<20 }))
	if code := e.agent.Wait(t); code != 0 {
		t.Errorf("the agent exited with %d", code)
	}
}

func (c *cluster) lostEndpoint(t *testing.T) {
	kept, killed, silent := c.addEdge(t, "kept"), c.addEdge(t, "crashed"), c.addEdge(t, "silent")
	for _, lost := range []struct {
		*edge
		lose func()
	}{
		{killed, func() { killed.agent.Kill(t) }},
		{silent, func() { silent.Partition(t, c.server.Host) }},
	} {
		service := c.server.StandInService(t, lost.Name, 80, targetPort, kept.pod, lost.pod)
		route := traffic.Route{Socket: kept.Socket, Target: net.JoinHostPort(service.Spec.ClusterIP, "80")}
		lab.Eventually(t, "a route to the service", route.Try)
		lost.lose()
		// Dial from the moment of the loss until well after the server has noticed it.
		for after, pace := 0, time.Tick(50*time.Millisecond); after < 20; <-pace {
			must(t, route.Try())
			if len(c.server.Log().Lines("Tunnel agent disconnected", lost.Name)) > 0 {
				after++
			}
		}
	}
}

func (c *cluster) noSecondConnection(t *testing.T) {
	e := c.addEdge(t, "single")
	c.server.Host.CutOff(t, e.Host)
	conn := open(t, e.Route, traffic.Echo)
	warned := func(int64) bool { return len(c.server.Log().Lines("cannot open a second connection", "single")) > 0 }
	must(t, echoUntil(conn, 2, 64<<10, warned))
	if err := errors.Join(e.Try(), echoUntil(open(t, e.Route, traffic.Echo), 3, 1<<20, func(sent int64) bool { return sent > 8<<20 })); err != nil {
		t.Error(err)
	}
}
