package revoke

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"go.uber.org/fx"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/denylist"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	// applyLimit leaves room for an API server that must restart.
	applyLimit = 90 * time.Second
	maxSecrets = 2000
)

// Tokens reports whether the expiring token of that ID may join one more machine.
type Tokens func(ctx context.Context, id string) bool

// Commands serves postern node ls and revoke.
type Commands struct {
	fx.In

	Config   *config.Config
	Registry *admit.Registry
	Tokens   Tokens
	Servers  *rollout.Servers
	Agents   *tunnel.Server
	Client   kubernetes.Interface
	Log      *slog.Logger
}

// Revocation is what an operator must know once a node is revoked.
type Revocation struct {
	Node string `json:"node"`
	// Secrets are those that the node could read, as NAMESPACE/NAME.
	Secrets []string `json:"secrets"`
	// JoinedWith is "server token", "agent token" or a token's ID. It is empty if that is not known.
	JoinedWith string `json:"joinedWith,omitempty"`
	// TokenValid is set unless that token is known to join no further machine.
	TokenValid bool `json:"tokenValid"`
	// Unfinished says what is left to do by running the command again.
	Unfinished string `json:"unfinished,omitempty"`
}

// Revoke ends every credential of the node, on every server. It can be run again at any point.
func (c Commands) Revoke(ctx context.Context, name string) (Revocation, error) {
	if err := nodeinfo.ValidateName(name); err != nil {
		return Revocation{}, err
	}
	if err := c.Servers.Require(ctx, rollout.Revocation); err != nil {
		return Revocation{}, err
	}
	entry, err := c.deny(ctx, name)
	if err != nil {
		return Revocation{}, fmt.Errorf("nothing was changed: %w", err)
	}
	c.Log.Warn("Node was revoked", "node", name)
	// The pods go last, since a node that still had its rights could make them anew.
	unfinished := errors.Join(c.dropRecord(ctx, entry.Value), c.Servers.Await(ctx, rollout.Revocation, entry.Revision, applyLimit), c.deleteObjects(ctx, entry.Value))
	done := Revocation{Node: name, Secrets: append([]string{}, entry.Value.Secrets...), JoinedWith: entry.Value.JoinedWith}
	if done.TokenValid = c.tokenValid(ctx, entry.Value); unfinished != nil {
		done.Unfinished = unfinished.Error()
	}
	return done, nil
}

// deny stores the revocation, which is the one write that counts.
func (c Commands) deny(ctx context.Context, name string) (none mirror.Entry[denylist.Entry], err error) {
	list := c.Registry.Revoked
	all, _, err := list.FetchAll(ctx)
	if err != nil {
		return none, err
	}
	record, err := c.Registry.Records.Fetch(ctx, name)
	if err != nil {
		return none, err
	}
	if record.Value.Server {
		return none, fmt.Errorf("%s is a server, whose disk holds the CA keys, so it cannot be revoked; to take it out of the cluster, run: postern member remove %[1]s\n"+
			"If it was stolen, then run postern token rotate, and go on as docs/recovery.md says for a leaked token", name)
	}
	node, err := c.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return none, err
	}
	secrets, err := c.readableSecrets(ctx, name)
	if err != nil {
		return none, err
	}
	former := all[name]
	entry := former.Value
	if record.Exists() && record.Value.Epoch == entry.Epoch {
		entry.Secrets, entry.JoinedWith, entry.TokenSerial = nil, record.Value.JoinedWith, record.Value.TokenSerial // they were a former machine's
	}
	entry.Name, entry.Epoch, entry.Time = name, token.NewPassword()[:16], time.Now().UTC()
	entry.NodeUIDs = with(entry.NodeUIDs, node.UID, record.Value.NodeUID)
	entry.PasswordHashes = with(entry.PasswordHashes, record.Value.PasswordHash)
	entry.Secrets = with(entry.Secrets, secrets...)
	entry.Secrets = entry.Secrets[:min(len(entry.Secrets), maxSecrets)]
	if err := c.makeRoom(ctx, all, entry); err != nil {
		return none, err
	}
	if err := list.Swap(ctx, name, former.Revision, entry); err != nil {
		return none, err
	}
	return list.Fetch(ctx, name)
}

// with returns the sorted set of both, without the empty string.
func with[S ~string](set []S, more ...S) []S {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(slices.Concat(set, more)))), func(s S) bool { return s == "" })
}

// makeRoom forgets the revocations whose certificates and tokens have all expired.
func (c Commands) makeRoom(ctx context.Context, all map[string]mirror.Entry[denylist.Entry], added denylist.Entry) error {
	keep, kept := max(c.Config.CertificateLifetime, pki.DefaultLifetime)+24*time.Hour, []denylist.Entry{added}
	for name, entry := range all {
		if name != added.Name && (time.Since(entry.Value.Time) < keep || c.Registry.Revoked.Delete(ctx, name, entry.Revision) != nil) {
			kept = append(kept, entry.Value)
		}
	}
	if len(denylist.Condition(kept, 0)) > denylist.MaxCondition {
		return fmt.Errorf("the %d nodes that were revoked within a certificate's lifetime fill the list", len(kept)-1)
	}
	return nil
}

func (c Commands) dropRecord(ctx context.Context, revoked denylist.Entry) error {
	records := c.Registry.Records
	record, err := records.Fetch(ctx, revoked.Name)
	if err != nil || !record.Exists() || record.Value.Epoch == revoked.Epoch {
		return err
	}
	return records.Delete(ctx, revoked.Name, record.Revision)
}

func (c Commands) podsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	pods, err := c.Client.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
	if err != nil {
		return nil, fmt.Errorf("list its pods: %w", err)
	}
	return pods.Items, nil
}

// deleteObjects does not wait for a kubelet that will never answer. Deleting a pod also ends its tokens for other audiences.
func (c Commands) deleteObjects(ctx context.Context, revoked denylist.Entry) error {
	ignoreGone := func(what string, err error) error {
		if err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
			return nil
		}
		return fmt.Errorf("delete %s: %w", what, err)
	}
	pods, err := c.podsOn(ctx, revoked.Name)
	for _, uid := range revoked.NodeUIDs {
		err = errors.Join(err, ignoreGone("its Node", c.Client.CoreV1().Nodes().Delete(ctx, revoked.Name, *metav1.NewPreconditionDeleteOptions(string(uid)))))
	}
	for _, pod := range pods {
		options := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
		err = errors.Join(err, ignoreGone("pod "+pod.Namespace+"/"+pod.Name, c.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)))
	}
	return err
}

func (c Commands) tokenValid(ctx context.Context, revoked denylist.Entry) bool {
	id := revoked.JoinedWith
	if id == admit.ServerToken || id == admit.AgentToken {
		return revoked.TokenSerial >= c.Registry.TokenSerial(id)
	}
	return id == "" || c.Tokens(ctx, id)
}
