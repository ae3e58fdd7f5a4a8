// Package share moves image content between nodes.
//
// Each server reads every node's inventory through its tunnel. A node that wants content asks a
// server who has it. It then fetches it over the LAN with a ticket from that server, or else has
// the server fetch it through the other node's tunnel. So a node without a valid certificate gets nothing.
package share

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
)

const (
	// Port is where a node serves its neighbours.
	Port = 5001
	// Service is the name under which servers reach a node's Holder through the tunnel.
	Service = "images"

	// The supervisor's routes.
	findPath    = "/v1-postern/images/find"
	resolvePath = "/v1-postern/images/resolve"
	relayPath   = "/v1-postern/images/relay"
	// A Holder's routes.
	inventoryPath = "/inventory"
	contentPath   = "/content"

	ticketHeader = "Postern-Ticket"
	ticketLife   = time.Minute
	// arrivingHeader marks content that its sender is still downloading.
	arrivingHeader = "Postern-Arriving"

	maxBlobs         = 20_000
	maxTags          = 2_000
	maxInventorySize = 2 << 20
	maxManifestSize  = 4 << 20 // as containerd has it
	maxHolders       = 3       // in one answer

	// stallLimit ends a transfer that makes no progress, before containerd 2 gives up at 30 s.
	stallLimit = 25 * time.Second
	// arrivingStallLimit is that for such content. containerd ends a pull after 5 minutes without a byte.
	arrivingStallLimit = 4 * time.Minute
)

// A key stands for a digest or a name. It is short, since a server keeps every node's.
type key uint64

func keyOf[T ~string](text T) key {
	sum := sha256.Sum256([]byte(text))
	return key(binary.BigEndian.Uint64(sum[:]))
}

// An inventory is what a node tells the servers. Fields may be added but never renamed.
type inventory struct {
	Version string `json:"version"`
	// Router is the hardware address of the node's gateway, which tells sites with the same addresses apart.
	Router string `json:"router,omitempty"`
	// Certificate is the SHA-256 of the one that it shows on Port, or empty if it does not listen there.
	Certificate []byte `json:"certificate,omitempty"`
	// Secret signs tickets. They expire by Uptime, so that no two clocks need agree.
	Secret []byte        `json:"secret"`
	Uptime time.Duration `json:"uptime"`

	Blobs []key                 `json:"blobs"` // sorted
	Tags  map[key]digest.Digest `json:"tags"`
}

func readInventory(r io.Reader) (*inventory, error) {
	var v inventory
	if err := json.NewDecoder(io.LimitReader(r, maxInventorySize)).Decode(&v); err != nil {
		return nil, fmt.Errorf("its list of images cannot be read: %w", err)
	}
	if len(v.Blobs) > maxBlobs || len(v.Tags) > maxTags || max(len(v.Version), len(v.Router), len(v.Certificate), len(v.Secret)) > 64 {
		return nil, fmt.Errorf("its list of images is past the limits of %d blobs and %d tags", maxBlobs, maxTags)
	}
	for _, d := range v.Tags {
		if !Shareable(d) {
			return nil, fmt.Errorf("its list of images has the malformed digest %.80q", d)
		}
	}
	slices.Sort(v.Blobs)
	return &v, nil
}

func (v *inventory) has(k key) bool {
	_, found := slices.BinarySearch(v.Blobs, k)
	return found
}

// Shareable reports whether d is a well-formed SHA-256 digest, and so is safe in a path.
func Shareable(d digest.Digest) bool { return d.Validate() == nil && d.Algorithm() == digest.SHA256 }

// A source is a node that has some content. Only the name is set for one that is reached through a server.
type source struct {
	Node        string         `json:"node"`
	Address     netip.AddrPort `json:"address,omitzero"`
	Certificate []byte         `json:"certificate,omitempty"`
	Ticket      string         `json:"ticket,omitempty"`
}

// A resolution says which digest a tag has, and on the word of which node among others.
type resolution struct {
	Digest digest.Digest `json:"digest"`
	Node   string        `json:"node"`
}

func signTicket(secret []byte, d digest.Digest, until time.Duration) string {
	mac := hmac.New(sha256.New, secret)
	_, _ = fmt.Fprintf(mac, "%s %d", d, until)
	return fmt.Sprintf("%d.%x", until, mac.Sum(nil))
}

func validTicket(ticket string, secret []byte, d digest.Digest, uptime time.Duration) bool {
	digits, _, _ := strings.Cut(ticket, ".")
	until, err := strconv.ParseInt(digits, 10, 64)
	return err == nil && uptime <= time.Duration(until) && hmac.Equal([]byte(ticket), []byte(signTicket(secret, d, time.Duration(until))))
}

// A boundedWriter keeps a client that stops reading from holding a transfer open.
type boundedWriter struct{ http.ResponseWriter }

// WriteHeader does not wait for the first bytes, which may still be on their way here.
func (w boundedWriter) WriteHeader(status int) {
	w.ResponseWriter.WriteHeader(status)
	_, _ = w.Write(nil) // the next write fails too
}

func (w boundedWriter) Write(p []byte) (int, error) {
	control := http.NewResponseController(w.ResponseWriter)
	if err := control.SetWriteDeadline(time.Now().Add(2 * stallLimit)); err != nil {
		return 0, err
	}
	n, err := w.ResponseWriter.Write(p)
	if err != nil {
		return n, err
	}
	return n, control.Flush()
}

// CopyHeaders passes on what describes the body of an answer.
func CopyHeaders(to, from http.Header) {
	for _, name := range []string{"Content-Type", "Content-Length", "Content-Range", "Docker-Content-Digest"} {
		if value := from.Get(name); value != "" {
			to.Set(name, value)
		}
	}
}

func writeJSON[T inventory | resolution | []source](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // the other end asks again
}
