package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

// A keyChain finds S3 credentials where AWS's own tools do: in the variables, the shared files, then the role of the
// container or instance. minio's chain would pass over a broken file in silence, and search again for each request.
type keyChain struct {
	file     credentials.FileAWSCredentials
	role     credentials.IAM
	source   credentials.Provider // nil if none had keys; the client's lock guards it
	notFound atomic.Pointer[error]
}

func newKeyChain(proxy func(*http.Request) (*url.URL, error)) *keyChain {
	c := &keyChain{}
	// systemd gives a service of root no HOME.
	if self, err := user.Current(); err == nil && os.Getenv("HOME") == "" && os.Getenv("AWS_SHARED_CREDENTIALS_FILE") == "" {
		c.file.Filename = filepath.Join(self.HomeDir, ".aws", "credentials")
	}
	c.role.Client = &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		// Outside a cloud, the metadata address often swallows packets.
		DialContext: (&net.Dialer{Timeout: 2 * time.Second}).DialContext,
		// A metadata service is on the host's own link, and a proxy would get its own host's role.
		Proxy: func(r *http.Request) (*url.URL, error) {
			if _, err := netip.ParseAddr(r.URL.Hostname()); err == nil || proxy == nil {
				return nil, nil
			}
			return proxy(r)
		},
	}}
	return c
}

func (c *keyChain) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	c.source = nil
	for _, source := range []credentials.Provider{&credentials.EnvAWS{}, &c.file} {
		keys, err := source.RetrieveWithCredContext(cc)
		if keys.AccessKeyID != "" {
			c.source = source
			return keys, nil
		}
		// A file without a default profile is no fault, unless a profile was asked for.
		if err != nil && (os.Getenv("AWS_PROFILE") != "" || !errors.Is(err, fs.ErrNotExist) && !strings.Contains(err.Error(), "does not exist")) {
			if !errors.As(err, new(*fs.PathError)) {
				problem, _, _ := strings.Cut(err.Error(), ": ") // the rest quotes the line, which may hold a key
				err = errors.New(problem)
			}
			return keys, fmt.Errorf("read the AWS credentials file: %w", err)
		}
	}
	keys, err := credentials.Value{}, errors.New("AWS_EC2_METADATA_DISABLED is set")
	if !strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true") {
		keys, err = c.role.RetrieveWithCredContext(cc)
	}
	if err != nil {
		// A bucket may be open to anyone.
		c.notFound.Store(new(fmt.Errorf("no S3 credentials were found: set etcd-s3-access-key and etcd-s3-secret-key, "+
			"or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or write ~/.aws/credentials; there is no instance role: %w", err)))
		return credentials.Value{SignerType: credentials.SignatureAnonymous}, nil
	}
	c.source = &c.role
	return keys, nil
}

func (c *keyChain) Retrieve() (credentials.Value, error) { return c.RetrieveWithCredContext(nil) }

// IsExpired keeps even an answer of "none". Each save and each command has a chain of its own.
func (c *keyChain) IsExpired() bool {
	if c.source == nil {
		return c.missing() == nil
	}
	return c.source.IsExpired()
}

// missing says why requests are sent without credentials, or is nil.
func (c *keyChain) missing() error {
	if err := c.notFound.Load(); err != nil {
		return *err
	}
	return nil
}
