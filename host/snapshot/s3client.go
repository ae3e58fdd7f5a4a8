package snapshot

import (
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"golang.org/x/net/http/httpproxy"

	"github.com/postern-project/postern/host/textfile"
)

const maxCASize = 1 << 20

func newBucket(s Settings) (*bucket, error) {
	if s.EtcdS3Bucket == "" {
		return nil, errors.New("S3 needs a bucket; set etcd-s3-bucket")
	}
	transport, err := s3Transport(s)
	if err != nil {
		return nil, err
	}
	b := &bucket{transport: transport, name: s.EtcdS3Bucket, timeout: s.EtcdS3Timeout}
	if folder := strings.Trim(s.EtcdS3Folder, "/"); folder != "" {
		b.prefix = folder + "/"
	}
	keys := credentials.NewStaticV4(s.EtcdS3AccessKey, s.EtcdS3SecretKey, s.EtcdS3SessionToken)
	if s.EtcdS3AccessKey == "" && s.EtcdS3SecretKey == "" {
		b.keys = newKeyChain(transport.Proxy)
		keys = credentials.New(b.keys)
	}
	lookups := map[string]minio.BucketLookupType{"dns": minio.BucketLookupDNS, "path": minio.BucketLookupPath}
	scheme := "https://"
	if s.EtcdS3Insecure {
		scheme = "http://"
	}
	// Without a region, the client asks the service for the bucket's.
	b.client, err = minio.New(strings.TrimSuffix(strings.TrimPrefix(s.EtcdS3Endpoint, scheme), "/"), &minio.Options{
		Creds: keys, Secure: !s.EtcdS3Insecure, Region: s.EtcdS3Region, Transport: transport,
		BucketLookup: lookups[s.EtcdS3BucketLookupType], MaxRetries: 4,
	})
	if err != nil {
		return nil, fmt.Errorf("etcd-s3-endpoint: give HOST or HOST:PORT, and set etcd-s3-insecure for plain HTTP: %w", err)
	}
	return b, nil
}

func s3Transport(s Settings) (*http.Transport, error) {
	transport, err := minio.DefaultTransport(true)
	if err != nil {
		return nil, err
	}
	transport.TLSClientConfig.InsecureSkipVerify = s.EtcdS3SkipSSLVerify
	if s.EtcdS3EndpointCA != "" {
		if transport.TLSClientConfig.RootCAs, err = parseCAs(s.EtcdS3EndpointCA); err != nil {
			return nil, fmt.Errorf("etcd-s3-endpoint-ca: %w", err)
		}
	}
	switch s.EtcdS3Proxy {
	case "":
		// Not http.ProxyFromEnvironment, which in a server never chooses the proxy, for etcd's sake.
		choose := httpproxy.FromEnvironment().ProxyFunc()
		transport.Proxy = func(r *http.Request) (*url.URL, error) { return choose(r.URL) }
	case "none":
		transport.Proxy = nil
	default:
		proxy, err := url.Parse(s.EtcdS3Proxy)
		if err != nil {
			return nil, errors.New("etcd-s3-proxy is not a URL") // the parser's error would repeat its password
		}
		transport.Proxy = http.ProxyURL(proxy)
	}
	return transport, nil
}

// parseCAs takes PEM, or items separated by spaces, each the base64 of PEM or a file of it.
func parseCAs(value string) (*x509.CertPool, error) {
	pool, items := x509.NewCertPool(), strings.Fields(value)
	addBase64 := func(text string) bool {
		decoded, err := base64.StdEncoding.DecodeString(text)
		if err == nil {
			decoded, err = textfile.Decode(decoded)
		}
		return err == nil && pool.AppendCertsFromPEM(decoded)
	}
	// base64(1) breaks its output into lines.
	if pool.AppendCertsFromPEM([]byte(value)) || addBase64(strings.Join(items, "")) {
		return pool, nil
	}
	if _, err := os.Stat(value); err == nil || len(items) == 0 {
		items = []string{value} // one path, with spaces in it
	}
	for _, item := range items {
		if addBase64(item) {
			continue
		}
		text, err := textfile.Read(item, maxCASize)
		if err != nil {
			return nil, fmt.Errorf("%.80q is neither the base64 of a PEM certificate nor a file that can be read: %.200s", item, err.Error())
		}
		if !pool.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s holds no PEM certificate", item)
		}
	}
	return pool, nil
}
