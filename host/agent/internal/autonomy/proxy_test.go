package autonomy

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/pki"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A rig is a node whose API server has one Secret, or answers everything with status.
type rig struct {
	t        *testing.T
	dir      string
	status   atomic.Int32
	settings offlineapi.Settings
	proxy    *Proxy
	local    map[apicache.Client]kubeapi.Access
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, dir: t.TempDir()}
	api := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if status := r.status.Load(); status != 0 {
			w.WriteHeader(int(status))
			return
		}
		writeObject(w, &corev1.SecretList{Items: []corev1.Secret{{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "till"}}}})
	}))
	api.EnableHTTP2, api.TLS = true, &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	api.StartTLS()
	t.Cleanup(api.Close)
	ca := r.write("ca.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: api.Certificate().Raw}))
	r.settings = offlineapi.Settings{Upstream: map[apicache.Client]kubeapi.Access{}, PublicKeys: map[apicache.Client][]byte{}}
	for _, client := range []apicache.Client{apicache.Kubelet, apicache.KubeProxy, "stranger"} {
		key, keyPEM, _ := pki.NewKey()
		cert := must(must(pki.DeriveCA("test", [32]byte{})).Sign(key.Public(), pki.Spec{CommonName: string(client), Lifetime: time.Hour}))
		r.settings.Upstream[client] = kubeapi.Access{
			Address: api.Listener.Addr().String(), CAFile: ca, CertFile: r.write(string(client)+".crt", cert), KeyFile: r.write(string(client)+".key", keyPEM),
		}
		if client != "stranger" {
			r.settings.PublicKeys[client] = must(x509.MarshalPKIXPublicKey(key.Public()))
		}
	}
	r.restart(0)
	if _, err := r.secrets(apicache.Kubelet).List(t.Context(), metav1.ListOptions{}); err != nil {
		t.Fatal(err)
	}
	return r
}

func (r *rig) write(name string, content []byte) string {
	path := filepath.Join(r.dir, name)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		r.t.Fatal(err)
	}
	return path
}

func (r *rig) restart(status int32) {
	if r.proxy != nil {
		r.proxy.Stop()
	}
	r.status.Store(status)
	r.proxy = New("shop", r.dir, slog.New(slog.DiscardHandler))
	r.proxy.Admitted("a")
	r.local = must(r.proxy.Start(r.settings))
	r.t.Cleanup(r.proxy.Stop)
}

func (r *rig) secrets(client apicache.Client) typedcorev1.SecretInterface {
	return must(kubernetes.NewForConfig(r.local[client].RESTConfig())).CoreV1().Secrets("shop")
}

func TestOfflineOnlyWhoReadSomethingGetsIt(t *testing.T) {
	r := newRig(t)
	r.restart(http.StatusServiceUnavailable)
	for client, wanted := range map[apicache.Client]func(error) bool{
		apicache.Kubelet:   func(err error) bool { return err == nil },
		apicache.KubeProxy: apierrors.IsServiceUnavailable,
		"stranger":         apierrors.IsUnauthorized,
	} {
		_, listed := r.secrets(client).List(t.Context(), metav1.ListOptions{})
		_, got := r.secrets(client).Get(t.Context(), "till", metav1.GetOptions{})
		if !wanted(listed) || !wanted(got) {
			t.Errorf("%s got %v and %v", client, listed, got)
		}
	}
	if err := r.secrets(apicache.Kubelet).Delete(t.Context(), "till", metav1.DeleteOptions{}); !apierrors.IsServiceUnavailable(err) {
		t.Errorf("a write gave %v", err)
	}
	if item := r.proxy.Report(t.Context())[0]; item.Healthy || !strings.HasPrefix(item.Detail, "offline since") {
		t.Errorf("status says %+v", item)
	}

	// What was listed from the cache is listed again when the link is back.
	from := metav1.ListOptions{ResourceVersion: "7"}
	held := must(r.secrets(apicache.Kubelet).Watch(t.Context(), from))
	r.status.Store(0)
	if event, open := <-held.ResultChan(); open {
		t.Errorf("the watch gave %v", event)
	}
	if _, err := r.secrets(apicache.Kubelet).Watch(t.Context(), from); !apierrors.IsResourceExpired(err) {
		t.Errorf("the next watch gave %v", err)
	}
}

func TestNothingOutlivesARefusal(t *testing.T) {
	answer := func(status int32) func(*rig) {
		return func(r *rig) {
			r.status.Store(status)
			_, _ = r.secrets(apicache.Kubelet).List(r.t.Context(), metav1.ListOptions{})
		}
	}
	for name, refuse := range map[string]func(*rig){
		"of the certificate": answer(http.StatusUnauthorized),
		"of the object":      answer(http.StatusForbidden),
		"of an object that is not asked for": func(r *rig) {
			r.status.Store(http.StatusForbidden)
			r.proxy.sweep(r.t.Context(), false)
		},
		"by the supervisor, while the API server still answers": func(r *rig) {
			r.proxy.Refused(errors.New("deleted"))
			answer(0)(r)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.restart(0)
			refuse(r)
			r.restart(http.StatusServiceUnavailable)
			if list, err := r.secrets(apicache.Kubelet).List(t.Context(), metav1.ListOptions{}); !apierrors.IsServiceUnavailable(err) {
				t.Errorf("got %v and %v", list, err)
			}
		})
	}
}

func TestADamagedCacheDoesNotHoldUpANodeWithALink(t *testing.T) {
	r := newRig(t)
	r.proxy.Stop()
	for _, path := range must(filepath.Glob(filepath.Join(r.dir, "cache", "*"))) {
		r.write(filepath.Join("cache", filepath.Base(path)), []byte("rubbish"))
	}
	r.restart(0)
	list, err := r.secrets(apicache.Kubelet).List(t.Context(), metav1.ListOptions{})
	if aside := must(filepath.Glob(filepath.Join(r.dir, "cache", "*.set-aside"))); err != nil || len(list.Items) != 1 || len(aside) != 1 {
		t.Errorf("got %v and %v, with %v set aside", list, err, aside)
	}
}

func FuzzNewRequest(f *testing.F) {
	for _, seed := range []string{"/api/v1/namespaces/a/secrets?fieldSelector=metadata.name%3Db", "/apis/storage.k8s.io/v1/csinodes/a", "/api/v1/namespaces/a", "/api/v1/pods/"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, target string) {
		parsed, err := url.ParseRequestURI(target)
		if err != nil {
			return
		}
		if r := newRequest(apicache.Kubelet, http.MethodGet, *parsed, http.Header{}, nil); r.isKept() {
			if again := requestFor(r.key); again.key != r.key || again.verb != r.verb || again.url.Path != parsed.Path {
				t.Errorf("%+v would be asked again as %+v", r, again)
			}
		}
	})
}
