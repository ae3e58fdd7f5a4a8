package policy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/sdk/sdktest"
)

// offer is what a fake registry has under every tag: a manifest that names one module, and the bytes that it sends for it.
type offer struct {
	named, sent []byte
	size        int // if not that of named
}

func (o *offer) manifest() string {
	return fmt.Sprintf(`{"layers":[{"mediaType":"application/wasm","digest":%q,"size":%d}]}`, digest.FromBytes(o.named), max(o.size, len(o.named)))
}

func honest(binary []byte) *offer { return &offer{named: binary, sent: binary} }

// fakeRegistry is down while it has no offer. It claims whatever digest it is asked for.
func fakeRegistry(t *testing.T) (repository string, current *atomic.Pointer[offer]) {
	current = new(atomic.Pointer[offer])
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		o, last := current.Load(), path.Base(r.URL.Path)
		switch {
		case o == nil:
			http.Error(w, "down", http.StatusServiceUnavailable)
		case strings.Contains(r.URL.Path, "/blobs/"):
			_, _ = w.Write(o.sent)
		case strings.Contains(r.URL.Path, "/manifests/") && !strings.HasPrefix(last, "sha256-"):
			w.Header().Set("Content-Type", "application/vnd.oci.image.manifest.v1+json")
			if strings.HasPrefix(last, "sha256:") {
				w.Header().Set("Docker-Content-Digest", last)
			}
			fmt.Fprint(w, o.manifest())
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return "oci://" + server.Listener.Addr().String() + "/guard", current
}

func TestABadRegistryIsNamedAsTheCause(t *testing.T) {
	repository, current := fakeRegistry(t)
	good, swapped := denying("v1"), denying("v2")
	pinned := "@" + digest.FromString(honest(good).manifest()).String()
	for _, c := range []struct {
		offer           *offer
		reference, want string
	}{
		{honest(good), pinned, "<nil>"},
		{nil, ":v1", "503"},
		{&offer{named: good, sent: swapped}, ":v1", "other content than the digest names"},
		{honest(swapped), pinned, "other content than the digest names"},
		{&offer{named: good, size: 1 << 40}, ":v1", "larger than the limit of 16 MiB"},
		{honest([]byte("<html>404</html>")), "", "not a WASM module"},
	} {
		current.Store(c.offer)
		if _, _, err := Fetch(t.Context(), repository+c.reference); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestASourceIsFetchedAndKept(t *testing.T) {
	r := newRig(t)
	repository, current := fakeRegistry(t)
	kept := t.TempDir()
	source := func(p *config.Policy) { p.Source = config.PolicySource(repository + ":v1") }
	restarted := func(dir string) *rig {
		next := &rig{New(config.NewLive(r.live.Current()), "", r.log), t, r.dir, nil}
		next.loader.builtinBinary, next.loader.sources.dir = r.loader.builtinBinary, dir
		t.Cleanup(next.Close)
		next.reload(false)
		return next
	}
	r.loader.sources.dir = kept
	r.watch()
	r.await("direct: pod")

	r.configure("guard", source)
	r.await("direct: pod [guard rejected]")
	restarted(t.TempDir()).want("503 policy guard failed: it cannot be fetched")

	current.Store(honest(denying("v1")))
	r.await("deny: v1 [guard active]")
	restarted(t.TempDir()).want("deny: v1 [guard active]")

	current.Store(honest([]byte("not a module")))
	r.configure("guard", source)
	r.await("deny: v1 [guard stale]")
	restarted(kept).want("deny: v1")

	current.Store(honest(denying("v2")))
	r.configure("guard", source)
	r.await("deny: v2 [guard active]")
	current.Store(nil)
	r.configure("guard", source)
	r.want("deny: v2 [guard active]")
	restarted(kept).want("deny: v2 [guard active]")

	r.write("guard.wasm", denying("the file"))
	r.Reload()
	if verdict := r.Decide(sdktest.To("192.0.2.7:443")); verdict.Reason != "v2" {
		t.Errorf("got %v; a source outranks a file", verdict)
	}
}
