package pull

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/postern-project/postern/host/images/internal/share"
)

func (p *Proxy) fromPeers(w http.ResponseWriter, r request, way share.Way) (err error) {
	switch {
	case r.kind == "manifests":
		err = p.manifestFromPeers(w, r, way)
	case r.Method == http.MethodGet:
		var response *http.Response
		if response, err = p.Peers.Blob(r.Context(), way, digest.Digest(r.reference), r.Header.Get("Range")); err == nil {
			p.pass(w, response, string(way))
		}
	default:
		return errNotFound
	}
	switch {
	case err == nil:
		return nil
	// containerd reports the first fault, which must not be that a neighbour could not help.
	case way == share.Direct, errors.Is(err, share.ErrNotFound), r.Context().Err() != nil:
		return errNotFound
	}
	p.Log.Warn("Cannot fetch an image from other nodes", "image", r.registry+"/"+r.repository, "reference", r.reference, "error", err)
	return fmt.Errorf("other nodes: %w", err)
}

func (p *Proxy) manifestFromPeers(w http.ResponseWriter, r request, way share.Way) (err error) {
	var text []byte
	d := digest.Digest(r.reference)
	if isTag := !strings.Contains(r.reference, ":"); isTag {
		if way == share.Direct || r.reference == "latest" {
			return share.ErrNotFound
		}
		if d, err = p.Peers.Resolve(r.Context(), r.registry+"/"+r.repository+":"+r.reference); err != nil {
			return err
		}
		// Neighbours have not been asked yet, since the digest was not known.
		if text, err = p.Peers.Manifest(r.Context(), share.Direct, d); err == nil {
			way = share.Direct
		}
	}
	if text == nil {
		if text, err = p.Peers.Manifest(r.Context(), way, d); err != nil {
			return err
		}
	}
	// The type comes from the checked content, not from the node that sent it.
	var index oci.Index
	if err := json.Unmarshal(text, &index); err != nil || index.SchemaVersion != 2 {
		return fmt.Errorf("%s is not a manifest", d)
	}
	implied := oci.MediaTypeImageManifest
	if index.Manifests != nil {
		implied = oci.MediaTypeImageIndex
	}
	w.Header().Set("Content-Type", cmp.Or(index.MediaType, implied))
	w.Header().Set("Content-Length", strconv.Itoa(len(text)))
	w.Header().Set("Docker-Content-Digest", d.String())
	_, _ = counted{w, p.Bytes.WithLabelValues(string(way))}.Write(text) // containerd asks again
	return nil
}
