// Package leases lets attached servers find each other, each by a Lease that it
// renews, and tells their agents. Neither admission nor routing waits for it.
package leases

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	serverLabel       = "postern.io/server"
	addressAnnotation = "postern.io/address"
	caAnnotation      = "postern.io/ca-hash"

	listEvery   = 2 * time.Second
	renewEvery  = 10 * time.Second
	lifetime    = 30 * time.Second
	callTimeout = 5 * time.Second
	maxServers  = 64
	// toleratedFaults keeps an API server that is starting or stopping from sending every agent searching.
	toleratedFaults = 2
)

// Self is what a server says in its Lease.
type Self struct {
	tunnel.ServerInfo
	// CAHash shows whether two servers have the same token. It is empty if that does not matter.
	CAHash string
}

// A peer's age is taken on this server's clock, so that clocks need not agree.
type peer struct {
	Self

	version  string
	changed  time.Time
	policies string
}

// Roster is the servers that renew a Lease.
type Roster struct {
	self      Self
	namespace string
	client    kubernetes.Interface
	log       *slog.Logger
	complain  rate.Sometimes
	renewed   time.Time     // belongs to Run
	chain     *policy.Chain // nil if there are no policies to tell of

	mu     sync.Mutex // guards the rest
	peers  map[string]peer
	outage error // why the API server gave no answer
	fault  error // why, although it answers, the Leases cannot be kept
	faults int   // rounds in a row with a fault
}

// New returns a Roster that knows only self until it is run.
func New(self Self, namespace string, client kubernetes.Interface, log *slog.Logger) *Roster {
	return &Roster{self: self, namespace: namespace, client: client, log: log, complain: rate.Sometimes{Interval: 5 * time.Minute}}
}

// Run keeps this server's Lease and reads the others', and calls after at the end of each round.
func (r *Roster) Run(ctx context.Context, after func()) {
	for ok := true; ok; ok = background.Pause(ctx, listEvery) {
		r.round(ctx, time.Now())
		after()
	}
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	// If this fails, the others see the Lease expire.
	_ = r.client.CoordinationV1().Leases(r.namespace).Delete(leaving, r.self.ID, metav1.DeleteOptions{})
}

func (r *Roster) round(ctx context.Context, now time.Time) {
	limited, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	leases := r.client.CoordinationV1().Leases(r.namespace)
	list, err := leases.List(limited, metav1.ListOptions{LabelSelector: serverLabel, Limit: maxServers})
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		r.note(err, !apierrors.IsForbidden(err) && !apierrors.IsUnauthorized(err), now)
		return
	}
	var own *coordinationv1.Lease
	if at := slices.IndexFunc(list.Items, func(l coordinationv1.Lease) bool { return l.Name == r.self.ID }); at >= 0 {
		own = &list.Items[at]
	}
	expired := r.observe(list.Items, now)
	if own == nil || now.Sub(r.renewed) >= renewEvery || own.Annotations[policiesAnnotation] != r.ownPolicies() {
		if err = r.renew(limited, own, now); err == nil {
			r.renewed = now
		}
	}
	if r.note(err, false, now); err != nil {
		return
	}
	for _, lease := range expired {
		// Any server may win this race, and one that has renewed meanwhile keeps its Lease.
		_ = leases.Delete(limited, lease.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &lease.ResourceVersion}})
	}
}

// observe takes a new list, and returns the Leases that nobody renews.
func (r *Roster) observe(leases []coordinationv1.Lease, now time.Time) (expired []coordinationv1.Lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	peers := map[string]peer{}
	for _, lease := range leases {
		if lease.Name == r.self.ID {
			continue
		}
		p, known := r.peers[lease.Name]
		if !known || p.version != lease.ResourceVersion {
			p = peer{describe(&lease), lease.ResourceVersion, now, lease.Annotations[policiesAnnotation]}
		}
		if peers[lease.Name] = p; now.Sub(p.changed) > lifetime {
			expired = append(expired, lease)
		}
	}
	r.peers = peers
	return expired
}

func describe(lease *coordinationv1.Lease) Self {
	s := Self{tunnel.ServerInfo{ID: lease.Name}, lease.Annotations[caAnnotation]}
	if address, err := netip.ParseAddrPort(lease.Annotations[addressAnnotation]); err == nil {
		s.Address = address.String()
	}
	return s
}

func (r *Roster) renew(ctx context.Context, lease *coordinationv1.Lease, now time.Time) (err error) {
	leases, exists := r.client.CoordinationV1().Leases(r.namespace), lease != nil
	if !exists {
		lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: r.self.ID, Labels: map[string]string{serverLabel: "true"}}}
	}
	lease.Annotations = map[string]string{addressAnnotation: r.self.Address, caAnnotation: r.self.CAHash, policiesAnnotation: r.ownPolicies()}
	lease.Spec = coordinationv1.LeaseSpec{
		HolderIdentity: &r.self.ID, LeaseDurationSeconds: new(int32(lifetime.Seconds())), RenewTime: &metav1.MicroTime{Time: now},
	}
	if exists {
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	}
	if _, err = leases.Create(ctx, lease, metav1.CreateOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	// Only an administrator's kubeconfig gets here: the shipped roles come with their namespace.
	_, _ = r.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: r.namespace}}, metav1.CreateOptions{})
	_, err = leases.Create(ctx, lease, metav1.CreateOptions{})
	return err
}

// note records how a round ended. While this server cannot renew, the others' silence does not count against them.
func (r *Roster) note(err error, outage bool, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outage = nil
	switch {
	case err == nil:
		r.fault, r.faults = nil, 0
		return
	case outage:
		r.outage = err
	default:
		if r.fault, r.faults = err, r.faults+1; r.faults > toleratedFaults {
			r.complain.Do(func() {
				r.log.Warn("Cannot keep this server's Lease; agents will search for the servers", "error", err)
			})
		}
	}
	for id, p := range r.peers {
		p.changed = now
		r.peers[id] = p
	}
}

// Servers lists the servers by ID, this one included. The last list stands while the API server is down.
func (r *Roster) Servers() []tunnel.ServerInfo {
	r.mu.Lock()
	defer r.mu.Unlock()
	servers := []tunnel.ServerInfo{r.self.ServerInfo}
	for _, p := range r.peers {
		servers = append(servers, p.ServerInfo)
	}
	if r.faults > toleratedFaults {
		servers = append(servers, tunnel.ServerInfo{ID: attach.UnknownServer})
	}
	slices.SortFunc(servers, func(a, b tunnel.ServerInfo) int { return strings.Compare(a.ID, b.ID) })
	return servers
}

func (r *Roster) report(context.Context) []health.Item {
	r.mu.Lock()
	defer r.mu.Unlock()
	own := health.Item{Name: r.self.ID, Detail: "this server", Healthy: r.outage == nil && r.faults <= toleratedFaults}
	if r.outage != nil {
		own.Detail += "; the API server does not answer, so routes follow the last index: " + plaintext.Line(r.outage.Error(), 300)
	} else if !own.Healthy {
		own.Detail += fmt.Sprintf("; cannot keep its Lease in %s: %s; apply configs/attached/rbac.yaml", r.namespace, plaintext.Line(r.fault.Error(), 300))
	}
	items := []health.Item{own}
	for _, id := range slices.Sorted(maps.Keys(r.peers)) {
		item := health.Item{Name: id, Detail: "holds a Lease", Healthy: true}
		if theirs := r.peers[id].CAHash; theirs != "" && r.self.CAHash != "" && theirs != r.self.CAHash {
			item.Healthy, item.Detail = false, "has another token than this server, so no agent trusts both; give all servers the same"
		}
		items = append(items, item)
	}
	return items
}
