//go:build linux

package rotation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	podName = "web"
	// marker is in the value of every Secret, so a search for it finds one that is in the clear.
	marker = "a-value-to-keep-secret"
	pace   = 500 * time.Millisecond
)

// A load writes Secrets through each server in turn and reads them back through the next, and dials the pod through each.
// A write may fail, but one that was acknowledged must stay. A dial may fail only on a server that the test has killed.
type load struct {
	servers []*lab.Server
	pod     string
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu           sync.Mutex // guards the rest
	acknowledged []string
	failedWrites int
	dials        int
	// kills counts each server's kills and returns, so it is odd while the server is down.
	kills  map[*lab.Server]int
	faults []error
}

func startLoad(t *testing.T, servers []*lab.Server, pod string) *load {
	ctx, cancel := context.WithCancel(t.Context())
	l := &load{servers: servers, pod: pod, cancel: cancel, kills: map[*lab.Server]int{}}
	for _, s := range servers {
		l.awaitService(t, s)
	}
	l.running.Go(func() { l.write(ctx) })
	l.running.Go(func() { l.dial(ctx) })
	t.Cleanup(func() { cancel(); l.running.Wait() })
	return l
}

func (l *load) locked(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
}

func secretNamed(name string) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string][]byte{"value": []byte(marker + name)}}
}

// clientOf reads the kubeconfig anew, since its CA may have changed.
func clientOf(s *lab.Server) (kubernetes.Interface, error) {
	config, err := clientcmd.BuildConfigFromFlags("", s.Kubeconfig)
	if err != nil {
		return nil, err
	}
	config.Dial, config.Timeout, config.QPS = s.Host.DialContext, 20*time.Second, -1
	return kubernetes.NewForConfig(config)
}

func (l *load) write(ctx context.Context) {
	clients := map[*lab.Server]kubernetes.Interface{}
	call := func(turn int, use func(kubernetes.Interface) error) (err error) {
		s := l.servers[turn%len(l.servers)]
		if clients[s] == nil {
			clients[s], err = clientOf(s)
		}
		if err == nil {
			err = use(clients[s])
		}
		if err != nil {
			delete(clients, s)
		}
		return err
	}
	for n := 0; background.Pause(ctx, pace); n++ {
		name := fmt.Sprint("secret-", n)
		if call(n, func(c kubernetes.Interface) error {
			_, err := c.CoreV1().Secrets("default").Create(ctx, secretNamed(name), metav1.CreateOptions{})
			return err
		}) != nil {
			l.locked(func() { l.failedWrites++ })
			continue
		}
		l.locked(func() { l.acknowledged = append(l.acknowledged, name) })
		err := call(n+1, func(c kubernetes.Interface) error {
			_, err := c.CoreV1().Secrets("default").Get(ctx, name, metav1.GetOptions{})
			return err
		})
		// These are the API server's words for a value whose key it lacks.
		if err != nil && slices.ContainsFunc([]string{"no matching", "identity transformer", "not found"}, func(part string) bool { return strings.Contains(err.Error(), part) }) {
			l.locked(func() { l.faults = append(l.faults, fmt.Errorf("another server cannot read %s: %w", name, err)) })
		}
	}
}

func (l *load) reachPod(s *lab.Server) error {
	page, err := traffic.Route{Socket: s.EgressSocket(), Target: l.pod}.Get()
	if err == nil && page != podName {
		err = fmt.Errorf("the pod answered %q", page)
	}
	return err
}

func (l *load) dial(ctx context.Context) {
	for n := 0; background.Pause(ctx, pace/2); n++ {
		s := l.servers[n%len(l.servers)]
		var kills int
		if l.locked(func() { kills = l.kills[s] }); kills%2 == 1 {
			continue
		}
		err := l.reachPod(s)
		l.locked(func() {
			if l.dials++; err != nil && l.kills[s] == kills {
				l.faults = append(l.faults, fmt.Errorf("a dial through %s at %s: %w", s.Host.Name, time.Now().Format(time.TimeOnly), err))
			}
		})
	}
}

func (l *load) awaitService(t *testing.T, s *lab.Server) {
	t.Helper()
	s.WaitReady(t)
	lab.Eventually(t, "the pod through "+s.Host.Name, func() error { return l.reachPod(s) })
}

// kill is kill -9. The server stays down until revive.
func (l *load) kill(t *testing.T, s *lab.Server) {
	l.locked(func() { l.kills[s]++ })
	s.Kill(t)
}

func (l *load) revive(t *testing.T, s *lab.Server) {
	t.Helper()
	s.Restart(t)
	l.awaitService(t, s)
	l.locked(func() { l.kills[s]++ })
}

// wantNothingLost waits for more writes and dials, and then reads every Secret through every server.
func (l *load) wantNothingLost(t *testing.T) {
	t.Helper()
	var acknowledged []string
	var writes, dials int
	l.locked(func() { writes, dials = len(l.acknowledged)+len(l.servers), l.dials+len(l.servers) })
	lab.Eventually(t, "more writes and dials", func() (err error) {
		l.locked(func() {
			if acknowledged = slices.Clone(l.acknowledged); len(acknowledged) < writes || l.dials < dials {
				err = fmt.Errorf("%d writes and %d dials", len(acknowledged), l.dials)
			}
		})
		return err
	})
	for _, s := range l.servers {
		lab.Eventually(t, "every Secret through "+s.Host.Name, func() error { return holds(t.Context(), s.Client(t), acknowledged) })
	}
	var faults []error
	l.locked(func() {
		faults, l.faults = l.faults, nil
		t.Logf("so far: %d writes acknowledged, %d failed, %d dials", len(l.acknowledged), l.failedWrites, l.dials)
	})
	must(t, faults...)
}

// stop returns the names of the Secrets that were acknowledged.
func (l *load) stop(t *testing.T) []string {
	t.Helper()
	l.cancel()
	l.running.Wait()
	must(t, l.faults...)
	return l.acknowledged
}

// holds lists every Secret. A list may come from the API server's cache and decrypt nothing, so it also gets the oldest by name.
func holds(ctx context.Context, client kubernetes.Interface, names []string) error {
	if len(names) == 0 {
		return errors.New("no Secret was written")
	}
	secrets := client.CoreV1().Secrets("default")
	list, err := secrets.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	values := map[string]string{}
	for _, secret := range list.Items {
		values[secret.Name] = string(secret.Data["value"])
	}
	for i, name := range names {
		if i < 10 {
			secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			values[name] = string(secret.Data["value"])
		}
		if values[name] != marker+name {
			return fmt.Errorf("%s holds %q", name, values[name])
		}
	}
	return nil
}
