//go:build linux

package sites_test

import (
	"archive/tar"
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/bcrypt"
	"k8s.io/client-go/util/cert"
	"oras.land/oras-go/v2"
	"oras.land/oras-go/v2/registry/remote"
	"oras.land/oras-go/v2/registry/remote/auth"

	"github.com/postern-project/postern/integration/lab"
)

const (
	registryUser, registryPassword = "puller", "a-password-that-no-log-may-show"
	registryName                   = "private.lab.test"
)

var registryProgram = lab.Debian("docker-registry", "docker-registry")

// A registry is a real one, with a password and a CA of its own.
type registry struct {
	*lab.Process
	address string
	ca      []byte
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func startRegistry(t *testing.T, h *lab.Host) *registry {
	chain, key, certErr := cert.GenerateSelfSignedCertKey(registryName, []net.IP{h.IP.AsSlice()}, nil)
	hash, hashErr := bcrypt.GenerateFromPassword([]byte(registryPassword), bcrypt.MinCost)
	must(t, certErr, hashErr)
	settings := h.WriteFile(t, "registry.yaml", fmt.Sprintf(
		`{version: 0.1, storage: {inmemory: {}}, http: {addr: ":5000", tls: {certificate: %q, key: %q}}, auth: {htpasswd: {realm: lab, path: %q}}}`,
		h.WriteFile(t, "tls.crt", string(chain)), h.WriteFile(t, "tls.key", string(key)), h.WriteFile(t, "htpasswd", registryUser+":"+string(hash))))
	r := &registry{Process: h.Start(t, registryProgram.Path(t), "serve", settings), address: h.Address(5000), ca: chain}
	r.WaitLog(t, "listening on")
	return r
}

// push stores an image that prints its repository's name, and returns its one layer, which no other image has.
func (r *registry) push(t *testing.T, name, tag string) oci.Descriptor {
	busybox, err := os.ReadFile(filepath.Join(lab.NodeTools.Path(t), "usr/bin/busybox"))
	must(t, err)
	var files bytes.Buffer
	archive := tar.NewWriter(&files)
	for path, content := range map[string][]byte{"busybox": busybox, "name": []byte(name)} {
		must(t, archive.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(content))}))
		_, err := archive.Write(content)
		must(t, err)
	}
	must(t, archive.Close())

	repository, err := remote.NewRepository(r.address + "/" + name)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(r.ca)
	repository.Client = &auth.Client{
		Client:     &http.Client{Transport: &http.Transport{DialContext: r.Host.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}}},
		Credential: auth.StaticCredential(r.address, auth.Credential{Username: registryUser, Password: registryPassword}),
	}
	layer, layerErr := oras.PushBytes(t.Context(), repository, oci.MediaTypeImageLayer, files.Bytes())
	text, _ := json.Marshal(oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH}, RootFS: oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{layer.Digest}},
		Config: oci.ImageConfig{Cmd: []string{"/busybox", "sh", "-c", "/busybox cat /name; echo; /busybox sleep 3600"}},
	})
	config, configErr := oras.PushBytes(t.Context(), repository, oci.MediaTypeImageConfig, text)
	text, _ = json.Marshal(oci.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: oci.MediaTypeImageManifest, Config: config, Layers: []oci.Descriptor{layer}})
	_, err = oras.TagBytes(t.Context(), repository, oci.MediaTypeImageManifest, text, tag)
	must(t, layerErr, configErr, err)
	return layer
}
