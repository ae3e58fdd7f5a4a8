package share

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
)

const (
	// What a node sends at once. The second goes over its uplink.
	maxDirect, maxRelayed = 32, 8
	maxConnections        = 128 // on Port
	// inventoryRefresh bounds how far a server's idea of Uptime can drift.
	inventoryRefresh = 12 * time.Hour
)

// An Image is a name in containerd, and its manifest or index.
type Image struct {
	Name   string
	Digest digest.Digest
}

// A Holder offers one node's images.
type Holder struct {
	store     Store
	downloads *Downloads
	log       *slog.Logger
	secret    []byte
	began     time.Time
	tls       *tls.Config // nil unless it serves neighbours
	lan       net.Listener

	mu        sync.Mutex // guards the rest
	images    []Image
	inventory inventory     // its Version is empty before Publish
	changed   chan struct{} // closed when Version changes
}

// NewHolder returns a Holder of nothing. With a nil lan, other nodes reach it only through servers.
func NewHolder(store Store, downloads *Downloads, lan net.Listener, log *slog.Logger) (*Holder, error) {
	h := &Holder{store: store, downloads: downloads, lan: lan, log: log, secret: []byte(rand.Text()), began: time.Now(), changed: make(chan struct{})}
	h.inventory.Secret = h.secret
	if lan == nil {
		return h, nil
	}
	// It needs no name and no authority, since the servers pass on its hash.
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	sum := sha256.Sum256(der)
	h.inventory.Certificate = sum[:]
	h.tls = &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
	return h, err
}

// Publish tells the servers what this node shares, if that has changed.
func (h *Holder) Publish(images []Image, router string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.inventory.Version != "" && router == h.inventory.Router && slices.Equal(images, h.images) {
		return
	}
	found, tags := map[digest.Digest]bool{}, map[key]digest.Digest{}
	for _, image := range images {
		h.store.collect(image.Digest, found)
		// The tag latest moves by design, so one node's copy says nothing of it.
		if found[image.Digest] && len(tags) < maxTags && !strings.Contains(image.Name, "@") && !strings.HasSuffix(image.Name, ":latest") {
			tags[keyOf(image.Name)] = image.Digest
		}
	}
	var blobs []key
	for d := range maps.Keys(found) {
		blobs = append(blobs, keyOf(d))
	}
	if slices.Sort(blobs); len(blobs) > maxBlobs || len(tags) == maxTags {
		h.log.Warn("This node has more images than it can share; remove some", "max_blobs", maxBlobs, "max_tags", maxTags)
	}
	h.images = images
	h.inventory.Version, h.inventory.Router, h.inventory.Blobs, h.inventory.Tags = rand.Text(), router, blobs[:min(len(blobs), maxBlobs)], tags
	close(h.changed)
	h.changed = make(chan struct{})
}

// Shared counts the distinct images that were published.
func (h *Holder) Shared() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	distinct := map[digest.Digest]bool{}
	for _, image := range h.images {
		distinct[image.Digest] = true
	}
	return len(distinct)
}

func (h *Holder) current() (inventory, <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.inventory, h.changed
}

// Serve answers until ctx ends. Whoever can connect to tunnel is taken for a server.
func (h *Holder) Serve(ctx context.Context, tunnel net.Listener) {
	var work sync.WaitGroup
	defer work.Wait()
	serve := func(l net.Listener, handler http.Handler) {
		server := &http.Server{
			Handler: handler, ReadTimeout: 10 * time.Second, MaxHeaderBytes: 8 << 10,
			// Nodes of other sites have this address too, so failed handshakes are usual.
			ErrorLog: slog.NewLogLogger(h.log.Handler(), slog.LevelDebug),
		}
		server.SetKeepAlivesEnabled(false)
		context.AfterFunc(ctx, func() { _ = server.Close() })
		work.Go(func() { _ = server.Serve(l) })
	}
	servers := http.NewServeMux()
	servers.HandleFunc("GET "+inventoryPath, h.serveInventory)
	servers.Handle("GET "+contentPath, h.content(maxRelayed))
	serve(tunnel, servers)
	if h.lan != nil {
		serve(tls.NewListener(netutil.LimitListener(h.lan, maxConnections), h.tls), h.ticketed(h.content(maxDirect)))
	}
}

// serveInventory waits until the inventory is not the version that the server has.
func (h *Holder) serveInventory(w http.ResponseWriter, r *http.Request) {
	v, changed := h.current()
	if v.Version == "" || v.Version == r.FormValue("since") {
		select {
		case <-changed:
		case <-time.After(inventoryRefresh):
		case <-r.Context().Done():
			return
		}
		v, _ = h.current()
	}
	v.Uptime = time.Since(h.began)
	writeJSON(w, v)
}

func (h *Holder) ticketed(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !validTicket(r.Header.Get(ticketHeader), h.secret, digest.Digest(r.URL.Query().Get("digest")), time.Since(h.began)) {
			http.Error(w, "this takes a ticket from a server, which only the cluster's nodes get", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (h *Holder) content(limit int64) http.Handler {
	sending := semaphore.NewWeighted(limit)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		d := digest.Digest(r.URL.Query().Get("digest"))
		if !Shareable(d) {
			http.Error(w, "that is no SHA-256 digest", http.StatusBadRequest)
			return
		}
		if !sending.TryAcquire(1) {
			http.Error(w, "it is sending as much as it may at once", http.StatusTooManyRequests)
			return
		}
		defer sending.Release(1)
		var blob io.ReadSeekCloser
		// In this order, since a download that ends moves to the blobs.
		if download := h.store.openDownload(r.Context(), d, h.downloads.active); download != nil {
			blob = download
			w.Header().Set(arrivingHeader, "true")
		} else if file, err := os.Open(h.store.path(d)); err == nil {
			blob = file
		} else {
			http.Error(w, "it does not have that content", http.StatusNotFound)
			return
		}
		defer blob.Close()
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(boundedWriter{w}, r, "", time.Time{}, blob)
	})
}
