//go:build linux

package lab

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// A Lab is one network of hosts, on 192.0.2.0/24 and 2001:db8::/64. It ends with the test that made it.
type Lab struct {
	// Hub, at 192.0.2.1, is every host's gateway and name server, and leads nowhere.
	// It is a host too: the place for a proxy, a load balancer or an outside client.
	Hub *Host

	dir, logDir string

	mu    sync.Mutex // guards the rest
	hosts []*Host
	next  byte // the last number in the next host's addresses
	logs  []string
	names map[string][]netip.Addr // nil until the name server runs
}

// Blackhole is an address at which a dial from any host hangs. Other unknown addresses are unreachable.
var Blackhole = netip.MustParseAddr("198.51.100.254")

const (
	hubNumber       = 1
	firstHostNumber = 10
)

var unsafeInFileName = regexp.MustCompile(`[^\w.-]+`)

// New makes an empty lab. If the test fails, the lab keeps every log and prints the end of each.
func New(t T) *Lab {
	t.Helper()
	if scratch() == "" {
		t.Fatalf("call lab.Main from TestMain")
	}
	l := &Lab{next: firstHostNumber}
	var err error
	l.dir, err = os.MkdirTemp(scratch(), "")
	must(t, "making the lab", err)
	must(t, "making the lab", os.Chmod(l.dir, 0o755))
	logs := filepath.Join(cacheDir(), "logs")
	must(t, "making the lab", os.MkdirAll(logs, 0o755))
	l.logDir, err = os.MkdirTemp(logs, unsafeInFileName.ReplaceAllString(t.Name(), "_")+"-")
	must(t, "making the lab", err)
	t.Cleanup(func() { l.close(t) })
	t.Cleanup(func() { l.failOnRaceReport(t) })
	l.Hub = l.newHost("hub", hubNumber)
	l.Hub.boot(t)
	return l
}

// Host adds a host. The first has the address 192.0.2.10, the next 192.0.2.11.
func (l *Lab) Host(t T, name string) *Host {
	t.Helper()
	h := l.newHost(name, l.nextNumber())
	h.boot(t)
	return h
}

func (l *Lab) newHost(name string, number byte) *Host {
	dir := filepath.Join(l.dir, name)
	h := &Host{Name: name, Dir: dir, DataDir: filepath.Join(dir, "data"), Build: Postern, lab: l, id: number}
	h.IP, h.IP6 = addresses(number)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hosts = append(l.hosts, h)
	return h
}

func (l *Lab) nextNumber() byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.next++
	return l.next - 1
}

func (l *Lab) allHosts() []*Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.hosts)
}

// newLog creates a log file, numbered so that a listing shows the order of events.
func (l *Lab) newLog(name string) (*os.File, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	path := filepath.Join(l.logDir, fmt.Sprintf("%02d-%s.log", len(l.logs), name))
	l.logs = append(l.logs, path)
	return os.Create(path)
}

func (l *Lab) close(t T) {
	for _, h := range slices.Backward(l.allHosts()) {
		h.PowerOff()
		if t.Failed() {
			// Many hosts have neither.
			_ = os.CopyFS(filepath.Join(l.logDir, h.Name+"-children"), os.DirFS(filepath.Join(h.DataDir, "logs")))
			_ = os.CopyFS(filepath.Join(l.logDir, h.Name+"-pods"), os.DirFS(filepath.Join(h.Dir, "root/var/log/pods")))
		}
	}
	// Whatever resists removal here is reported when the sandbox ends.
	_ = os.RemoveAll(l.dir)
	if !t.Failed() {
		_ = os.RemoveAll(l.logDir)
		return
	}
	for _, path := range l.logs {
		if text := (Log{path: path}).String(); text != "" {
			t.Logf("end of %s:\n%s", filepath.Base(path), lastLines(text, 12))
		}
	}
	t.Logf("the logs are kept in %s", l.logDir)
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
