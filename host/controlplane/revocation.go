package controlplane

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"go.uber.org/fx"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/denylist"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/supervisor"
)

// The API server reads no revocation list, but it rereads its authorization config. A first
// authorizer there matches just the revoked credentials, so no other request waits for it, and
// its webhook only words the refusal: if that cannot be reached, the request is denied too.
const (
	authorizationConfig  = `{"apiVersion":"apiserver.config.k8s.io/v1","kind":"AuthorizationConfiguration","authorizers":[%s{"type":"Node","name":"node"},{"type":"RBAC","name":"rbac"}]}`
	revocationAuthorizer = `{"type":"Webhook","name":"postern-revocation","webhook":{"timeout":"2s","authorizedTTL":"1s","unauthorizedTTL":"5m",
"subjectAccessReviewVersion":"v1","matchConditionSubjectAccessReviewVersion":"v1","failurePolicy":"Deny",
"connectionInfo":{"type":"KubeConfigFile","kubeConfigFile":%s},"matchConditions":[{"expression":%s}]}},`
	webhookKubeconfig = `{"apiVersion":"v1","kind":"Config","current-context":"a","contexts":[{"name":"a","context":{"cluster":"a"}}],"clusters":[{"name":"a","cluster":{"server":"http://%s"}}]}`
	denial            = `{"apiVersion":"authorization.k8s.io/v1","kind":"SubjectAccessReview","status":{"allowed":false,"denied":true,"reason":"the node that this credential is from was revoked"}}`
)

var errOwnAuthorizers = errors.New("its kube-apiserver-arg sets authorizers other than Node,RBAC, so a node's certificates cannot be denied; remove authorization-config or authorization-mode")

// ownsAuthorization reports whether Postern may write the API server's list of authorizers.
func (c *ControlPlane) ownsAuthorization() bool {
	given := cmdline.Parse(c.cfg.KubeAPIServerArg)
	for _, mode := range given.List("authorization-mode") {
		if mode != "Node" && mode != "RBAC" {
			return false
		}
	}
	return !given.Has("authorization-config")
}

func (c *ControlPlane) authorizationFile() string { return c.dir.Path("server", "authorization.json") }

// revoker keeps this server's API server in step with the list of revoked nodes.
type revoker struct {
	*ControlPlane
	list    *denylist.List
	servers *rollout.Servers
	port    *supervisor.Server
	webhook *http.Server // nil until a node is revoked
	written int64        // the revision that is in force
}

func followRevocations(lc fx.Lifecycle, c *ControlPlane, servers *rollout.Servers, port *supervisor.Server) {
	v := &revoker{ControlPlane: c, list: denylist.New(c.store.Client(), c.log), servers: servers, port: port}
	changed := make(chan struct{}, 1)
	v.list.OnChange(func(string) { background.Wake(changed) })
	before := startup.Add(lc, startup.Step{Name: "revoked nodes", Needs: startup.DatastoreUp, Gives: startup.APIServerConfigured})
	v.list.Attach(before)
	before.Append(fx.StartStopHook(v.start, func() {
		if v.webhook != nil {
			_ = v.webhook.Close()
		}
	}))
	startup.Add(lc, startup.Step{Name: "revocations", Needs: startup.APIServerLaunched}).Append(background.Hook(func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
				_ = retry.Do(ctx, retry.Policy{Pause: time.Second, Log: c.log, Warning: "Cannot deny a revoked node; trying again"}, func() error { return v.apply(ctx) })
			}
		}
	}))
}

func (v *revoker) start() (err error) {
	if !v.ownsAuthorization() {
		if v.servers.Report(rollout.Revocation, 0, errOwnAuthorizers); v.list.Len() > 0 {
			return fmt.Errorf("nodes of this cluster were revoked, and this server would let them in: %w", errOwnAuthorizers)
		}
		return nil
	}
	v.written, err = v.write()
	v.servers.Report(rollout.Revocation, v.written, err)
	return err
}

func (v *revoker) revision() (newest int64, entries []denylist.Entry) {
	for _, listed := range v.list.Values() {
		// Read again, so that each entry and its revision belong together.
		if entry := v.list.Cached(listed.Name); entry.Exists() {
			newest, entries = max(newest, entry.Revision), append(entries, entry.Value)
		}
	}
	return newest, entries
}

func (v *revoker) write() (revision int64, err error) {
	revision, entries := v.revision()
	first := ""
	if len(entries) > 0 {
		kubeconfig := v.dir.Path("server", "revocation.kubeconfig")
		if err := v.serveWebhook(kubeconfig); err != nil {
			return 0, err
		}
		path, _ := json.Marshal(kubeconfig)
		condition, _ := json.Marshal(denylist.Condition(entries, revision))
		first = fmt.Sprintf(revocationAuthorizer, path, condition)
	}
	return revision, atomicfile.Write(v.authorizationFile(), fmt.Appendf(nil, authorizationConfig, first), 0o600)
}

func (v *revoker) serveWebhook(kubeconfig string) error {
	if v.webhook != nil {
		return nil
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(loopback.String(), "0"))
	if err != nil {
		return err
	}
	if err := atomicfile.Write(kubeconfig, fmt.Appendf(nil, webhookKubeconfig, listener.Addr()), 0o600); err != nil {
		return errors.Join(err, listener.Close())
	}
	v.webhook = &http.Server{ReadTimeout: 5 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, denial)
	})}
	go func() { _ = v.webhook.Serve(listener) }()
	return nil
}

// apply returns once the API server denies the revoked nodes, and nothing that they had open is left.
func (v *revoker) apply(ctx context.Context) error {
	if revision, _ := v.revision(); revision <= v.written {
		return nil
	}
	revision, err := v.write()
	if err == nil && !v.ports.Inner.IsValid() {
		// Its clients connect to it directly, so only its own end closes their watches.
		err = v.api.RestartAndWait(ctx)
	}
	if err == nil {
		err = v.api.WaitReady(ctx, func(ctx context.Context) error { return v.denies(ctx, denylist.Probe(revision)) })
	}
	if err == nil {
		v.port.DropAPIClients()
		v.written = revision
	}
	v.servers.Report(rollout.Revocation, v.written, err)
	return err
}

// denies asks as user for what every user may read. An internal error is a denial whose webhook a policy has blocked.
func (v *revoker) denies(ctx context.Context, user string) error {
	err := v.client.CoreV1().RESTClient().Get().AbsPath("/version").SetHeader("Impersonate-User", user).MaxRetries(0).Do(ctx).Error()
	if apierrors.IsForbidden(err) || apierrors.IsInternalError(err) {
		return nil
	}
	return cmp.Or(err, errors.New("it has not loaded "+v.authorizationFile()))
}
