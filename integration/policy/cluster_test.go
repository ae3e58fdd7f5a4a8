//go:build linux

package policy

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	pluginsDir     = "/etc/postern/plugins"
	configFile     = "/etc/postern/config.yaml"
	metricsAddress = "127.0.0.1:9100"

	// The pod echoes on each port from openPort to lastPort. No test's policy closes openPort.
	openPort    = 9000
	guardedPort = 9001
	lastPort    = 9007
)

// cluster is a server that has no route to the one pod, on the node edge.
type cluster struct {
	*lab.Server
	lab   *lab.Lab
	edge  *lab.Host
	podIP string
}

// startCluster starts the server with the given files in /etc/postern.
func startCluster(t testing.TB, files map[string]string) *cluster {
	t.Helper()
	l := lab.New(t)
	host, edge := l.Host(t, "server"), l.Host(t, "edge")
	must(t, os.MkdirAll(host.Path(pluginsDir), 0o755))
	for path, content := range files {
		host.WriteFile(t, path, content)
	}
	c := &cluster{lab: l, edge: edge}
	c.Server = host.StartServer(t, "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--debug=false",
		"--egress-selector-mode=pod", "--metrics-address="+metricsAddress, "--enable-pprof")
	edge.CutOff(t)
	edge.StartAgent(t, c.Server, "--disable-kubelet").WaitReady(t)
	c.StandInNode(t, edge)
	c.podIP = c.StandInPod(t, edge, "web").Status.PodIP
	for port := openPort; port <= lastPort; port++ {
		go traffic.Serve(edge.Listen(t, c.route(port).Target))
	}
	return c
}

func (c *cluster) to(target string) traffic.Route {
	return traffic.Route{Socket: c.EgressSocket(), Target: target}
}

func (c *cluster) route(port int) traffic.Route {
	return c.to(net.JoinHostPort(c.podIP, strconv.Itoa(port)))
}

// refused returns nil if a connection is refused with all the parts in its status line.
func refused(route traffic.Route, parts ...string) error {
	err := route.Try()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			return fmt.Errorf("%s: got %v, want %q", route.Target, err, part) //nolint:errorlint // it may be nil
		}
	}
	return nil
}

func (c *cluster) file(name string) string { return c.Host.Path(filepath.Join(pluginsDir, name)) }

// copyIn writes a module in place, as cp does.
func (c *cluster) copyIn(t testing.TB, name string, binary []byte) {
	t.Helper()
	must(t, os.WriteFile(c.file(name+".wasm"), binary, 0o644))
}

// install renames a module into place, and waits until it runs.
func (c *cluster) install(t testing.TB, name string, binary []byte) {
	t.Helper()
	log := c.Log().FromNow()
	must(t, os.WriteFile(c.file(".new"), binary, 0o644))
	must(t, os.Rename(c.file(".new"), c.file(name+".wasm")))
	log.Wait(t, "Policy loaded", "policy="+name, sandbox.Sum(binary))
}

// configure replaces the configuration file, and waits until SIGHUP has put it in force.
func (c *cluster) configure(t testing.TB, text string) {
	t.Helper()
	c.Host.WriteFile(t, configFile, text)
	log := c.Log().FromNow()
	c.Signal(t, syscall.SIGHUP)
	log.Wait(t, "Configuration reloaded")
}

// reset leaves only the built-in module.
func (c *cluster) reset(t testing.TB) {
	t.Helper()
	must(t, os.RemoveAll(c.file("")))
	must(t, os.Mkdir(c.file(""), 0o755))
	c.configure(t, "")
	lab.Eventually(t, "an empty chain", func() error {
		if chain := c.list(t); len(chain) > 1 {
			return fmt.Errorf("it holds %v", chain)
		}
		return c.route(openPort).Try()
	})
}

func (c *cluster) list(t testing.TB) map[string]policy.Status {
	t.Helper()
	var chain []policy.Status
	must(t, json.Unmarshal([]byte(c.Host.Postern(t, "policy", "ls", "-o", "json").OK(t)), &chain))
	byName := map[string]policy.Status{}
	for _, s := range chain {
		byName[s.Name] = s
	}
	return byName
}

func (c *cluster) get(t testing.TB, path string) string {
	t.Helper()
	page, err := c.Host.Get("http://" + metricsAddress + path)
	must(t, err)
	return page
}

func (c *cluster) metric(t testing.TB, series string) float64 {
	t.Helper()
	value, err := traffic.Sample(c.get(t, "/metrics"), series)
	must(t, err)
	return value
}
