package artifact

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/net/http/httpproxy"
	"oras.land/oras-go/v2"
	"oras.land/oras-go/v2/content"
	"oras.land/oras-go/v2/errdef"
	"oras.land/oras-go/v2/registry/remote"
	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/credentials"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/meter"
)

const (
	// Timeout bounds one push or pull.
	Timeout       = 2 * time.Minute
	answerTimeout = 15 * time.Second

	// These are what cosign upload wasm and Kubewarden write too.
	configType = "application/vnd.wasm.config.v1+json"
	layerType  = "application/vnd.wasm.content.layer.v1+wasm"

	bundleTypePrefix    = "application/vnd.dev.sigstore.bundle"
	signatureAnnotation = "dev.cosignproject.cosign/signature"
)

var transport = func() *http.Transport {
	t := http.DefaultTransport.(*http.Transport).Clone()
	t.ResponseHeaderTimeout = answerTimeout
	// Embedded etcd pins http.ProxyFromEnvironment to no proxy.
	t.Proxy = func(r *http.Request) (*url.URL, error) { return httpproxy.FromEnvironment().ProxyFunc()(r.URL) }
	return t
}()

type repository struct{ *remote.Repository }

func open(source config.PolicySource) (repository, error) {
	r, err := remote.NewRepository(source.Reference())
	if err != nil {
		return repository{}, err
	}
	client := &auth.Client{Client: &http.Client{Transport: transport}, Cache: auth.NewCache()}
	// A service without a home directory has no logins.
	if _, noHome := os.UserHomeDir(); noHome == nil || os.Getenv("DOCKER_CONFIG") != "" {
		logins, err := credentials.NewStoreFromDocker(credentials.StoreOptions{})
		if err != nil {
			return repository{}, err
		}
		client.Credential = credentials.Credential(logins)
	}
	r.Client, r.PlainHTTP, r.MaxMetadataBytes = client, source.PlainHTTP(), maxDocument
	r.Reference.Reference = r.Reference.ReferenceOrDefault()
	return repository{r}, nil
}

// Push uploads a module, and returns its reference by digest. The same module always gets the same digest.
func Push(ctx context.Context, binary []byte, to config.PolicySource) (config.PolicySource, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	r, err := open(to)
	manifest := oci.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: oci.MediaTypeImageManifest, Layers: make([]oci.Descriptor, 1)}
	if err == nil {
		manifest.Config, err = oras.PushBytes(ctx, r, configType, []byte("{}"))
	}
	if err == nil {
		manifest.Layers[0], err = oras.PushBytes(ctx, r, layerType, binary)
	}
	var pushed oci.Descriptor
	if err == nil {
		text, _ := json.Marshal(manifest)
		pushed, err = oras.TagBytes(ctx, r.Repository, manifest.MediaType, text, r.Reference.Reference)
	}
	if err != nil {
		return "", fmt.Errorf("it cannot be pushed to %s: %w", to, explain(err))
	}
	return to.At(pushed.Digest.String()), nil
}

// Pull downloads a module and its signatures, and checks every part against its digest.
func Pull(ctx context.Context, from config.PolicySource) (Artifact, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	a, err := pull(ctx, from)
	if err != nil {
		return Artifact{}, fmt.Errorf("it cannot be fetched from %s: %w", from, explain(err))
	}
	return a, nil
}

func pull(ctx context.Context, from config.PolicySource) (Artifact, error) {
	r, err := open(from)
	if err != nil {
		return Artifact{}, err
	}
	subject, manifest, err := r.manifest(ctx, r.Reference.Reference)
	if err != nil {
		return Artifact{}, err
	}
	layer, err := moduleLayer(manifest)
	if err != nil {
		return Artifact{}, err
	}
	if layer.Size > meter.MaxSize {
		return Artifact{}, meter.ErrTooLarge
	}
	a := Artifact{From: string(from.At(subject.Digest.String())), Manifest: manifest}
	if a.Binary, err = content.FetchAll(ctx, r.Blobs(), layer); err != nil {
		return Artifact{}, err
	}
	if err := r.signatures(ctx, subject, &a); err != nil {
		a.SignatureError = explain(err).Error()
	}
	return a, ctx.Err()
}

func (r repository) manifest(ctx context.Context, reference string) (oci.Descriptor, []byte, error) {
	return oras.FetchBytes(ctx, r.Repository, reference, oras.FetchBytesOptions{MaxBytes: maxDocument})
}

func moduleLayer(text []byte) (oci.Descriptor, error) {
	var manifest oci.Manifest
	if json.Unmarshal(text, &manifest) != nil || len(manifest.Layers) != 1 || manifest.Layers[0].MediaType != layerType && manifest.Layers[0].MediaType != "application/wasm" {
		return oci.Descriptor{}, errors.New("that is not one WASM module; upload it with postern policy push")
	}
	return manifest.Layers[0], nil
}

// signatures looks where cosign 2 puts them, under a tag, and where cosign 3 does, among the referrers.
func (r repository) signatures(ctx context.Context, subject oci.Descriptor, a *Artifact) error {
	errEnough := fmt.Errorf("it has more than %d signatures and attachments", maxSignatures)
	fetches := 0
	read := func(reference string) error {
		_, text, err := r.manifest(ctx, reference)
		if errors.Is(err, errdef.ErrNotFound) {
			return nil
		}
		var manifest oci.Manifest
		if err = cmp.Or(err, json.Unmarshal(text, &manifest)); err != nil {
			return err
		}
		for _, layer := range manifest.Layers {
			if fetches++; fetches > maxSignatures {
				return errEnough
			}
			signature, found, layerErr := r.signature(ctx, layer)
			if err = cmp.Or(err, layerErr); found {
				a.Signatures = append(a.Signatures, signature)
			}
		}
		return err
	}
	firstErr := read(strings.Replace(subject.Digest.String(), ":", "-", 1) + ".sig")
	// Not by artifact type, which cosign leaves out where a registry has no referrers API.
	err := r.Referrers(ctx, subject, "", func(referrers []oci.Descriptor) error {
		for _, referrer := range referrers {
			if fetches >= maxSignatures {
				return errEnough
			}
			firstErr = cmp.Or(firstErr, read(referrer.Digest.String()))
		}
		return nil
	})
	return cmp.Or(firstErr, err)
}

func (r repository) signature(ctx context.Context, layer oci.Descriptor) (s Signature, found bool, err error) {
	value, annotated := layer.Annotations[signatureAnnotation]
	if !annotated && !strings.HasPrefix(layer.MediaType, bundleTypePrefix) || layer.Size > maxDocument {
		return s, false, nil
	}
	switch s.Payload, err = content.FetchAll(ctx, r.Blobs(), layer); {
	case err != nil:
	case annotated:
		s.Value, err = base64.StdEncoding.DecodeString(value)
	default:
		s, err = parseSignature(s.Payload)
	}
	return s, err == nil, err
}

// explain adds the cure, and keeps a registry's own words to one line.
func explain(err error) error {
	text := plaintext.Line(err.Error(), 400)
	switch {
	case errors.Is(err, meter.ErrTooLarge):
		return err
	case errors.Is(err, content.ErrMismatchedDigest), errors.Is(err, content.ErrTrailingData):
		return fmt.Errorf("the registry sent other content than the digest names (%s)", text)
	case errors.Is(err, http.ErrSchemeMismatch):
		return errors.New("the registry does not speak TLS; if that is intended, write oci+http://")
	case errors.Is(err, auth.ErrBasicCredentialNotFound):
		return errors.New("the registry asks for a login; run docker login or cosign login as this user")
	}
	return errors.New(text)
}
