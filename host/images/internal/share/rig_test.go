package share

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
	"github.com/postern-project/postern/host/unixsock"
)

var discard = slog.New(slog.DiscardHandler)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

// A rig is a server and its nodes on loopback. The server sees them all at one address, as behind a balancer.
type rig struct {
	*Tracker
	tunnels, routes string
	addresses       sync.Map // by node
	count           byte
}

func (r *rig) Description(name string) (nodeinfo.Description, bool) {
	ip, known := r.addresses.Load(name)
	return nodeinfo.Description{InternalIPs: []netip.Addr{ip.(netip.Addr)}}, known
}

func (r *rig) IsServer(string) bool { return false }

func run(t *testing.T, work func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { work(t.Context()) })
	t.Cleanup(running.Wait)
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r, mux := &rig{}, http.NewServeMux()
	agents := tunnel.NewServer("server", tunneltest.Authenticate, discard)
	r.tunnels, _ = tunneltest.Serve(t, agents, "127.0.0.1:0")
	routes := httptest.NewServer(mux)
	t.Cleanup(routes.Close)
	// While that holds the port on 127.0.0.1, nothing can take it on every address.
	r.routes, r.Tracker = routes.URL, NewTracker(agents, r, routes.Listener.Addr().(*net.TCPAddr).AddrPort().Port(), discard)
	for _, route := range r.Routes(tunneltest.Authenticate) {
		mux.Handle(route.Pattern, route.Handler)
	}
	run(t, r.Run)
	return r
}

type node struct {
	*Holder
	*Client
	rig        *rig
	name       string
	disconnect func()
}

// node returns once the server has its inventory.
func (r *rig) node(t *testing.T, name, router string, images ...image) *node {
	r.count++
	ip := netip.AddrFrom4([4]byte{127, 0, 1, r.count})
	r.addresses.Store(name, ip)
	socket := filepath.Join(t.TempDir(), "socket")
	lan, lanErr := net.Listen("tcp", netip.AddrPortFrom(ip, r.port).String())
	servers, socketErr := unixsock.Listen(socket)
	holder, err := NewHolder(Store(t.TempDir()), &Downloads{}, lan, discard)
	must(t, lanErr, socketErr, err)
	run(t, func(ctx context.Context) { holder.Serve(ctx, servers) })
	n := &node{Holder: holder, rig: r, name: name}
	n.Client = NewClient(n, discard)
	options := tunneltest.Options(name, r.tunnels)
	options.Dial = func(ctx context.Context, _ tunnel.Target) (net.Conn, error) { return unixsock.Dial(ctx, socket) }
	n.disconnect = tunneltest.Run(t, tunnel.NewClient(options))
	n.publish(t, router, images...)
	return n
}

func (n *node) publish(t *testing.T, router string, images ...image) {
	var listed []Image
	for _, i := range images {
		for _, content := range [][]byte{i.manifest, i.layer} {
			must(t, atomicfile.Write(n.store.path(digest.FromBytes(content)), content, 0o600))
		}
		listed = append(listed, Image{i.name, digest.FromBytes(i.manifest)})
	}
	n.Publish(listed, router)
	want, _ := n.current()
	eventually(t, "the inventory of "+n.name, func() bool {
		n.rig.mu.Lock()
		defer n.rig.mu.Unlock()
		m := n.rig.members[n.name]
		return m != nil && m.inventory != nil && m.inventory.Version == want.Version
	})
}

func (n *node) Get(ctx context.Context, path string) (*http.Response, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, n.rig.routes+path, nil)
	request.Header = tunneltest.Options(n.name).Header()
	response, err := http.DefaultClient.Do(request)
	if err == nil {
		err = join.Check(response)
	}
	return response, err
}

func (n *node) read(t *testing.T, way Way, i image, byteRange string) (string, error) {
	response, err := n.Blob(t.Context(), way, digest.FromBytes(i.layer), byteRange)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return string(content), err
}

type image struct {
	name            string
	manifest, layer []byte
}

func newImage(name string) image {
	layer := fmt.Appendf(nil, "%s%0300000d", rand.Text(), 0)
	manifest, _ := json.Marshal(oci.Manifest{Layers: []oci.Descriptor{{Digest: digest.FromBytes(layer)}}})
	return image{name, manifest, layer}
}
