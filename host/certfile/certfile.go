// Package certfile follows certificate files that something else renews.
package certfile

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/textfile"
)

const (
	maxSize = 1 << 20
	// rereadAfter keeps a burst of handshakes from becoming a burst of reads.
	rereadAfter = time.Second
)

// Files is the last good value of some files. They are read when the value is
// asked for, not watched, so any way of replacing them works.
type Files[T any] struct {
	key   string
	paths []string
	parse func(contents [][]byte) (value T, expires time.Time, err error)
	log   *slog.Logger

	mu       sync.Mutex // guards the rest
	read     time.Time
	contents [][]byte
	value    T
	expires  time.Time
	fault    error
}

// Pair is a certificate and its key.
type Pair = Files[*tls.Certificate]

// Pool is a bundle of authorities.
type Pool = Files[*x509.CertPool]

// OpenPair reads a certificate and its key. key is the config key that names them, for messages.
func OpenPair(key, certPath, keyPath string, log *slog.Logger) (*Pair, error) {
	return open(&Pair{key: key, paths: []string{certPath, keyPath}, parse: parsePair, log: log})
}

// OpenPool reads a bundle of authorities.
func OpenPool(key, path string, log *slog.Logger) (*Pool, error) {
	return open(&Pool{key: key, paths: []string{path}, parse: parsePool, log: log})
}

func parsePair(contents [][]byte) (*tls.Certificate, time.Time, error) {
	pair, err := tls.X509KeyPair(contents[0], contents[1])
	if err != nil {
		return nil, time.Time{}, fmt.Errorf("%w; they must hold a PEM certificate and its unencrypted key", err)
	}
	return &pair, pair.Leaf.NotAfter, nil
}

func parsePool(contents [][]byte) (pool *x509.CertPool, expires time.Time, err error) {
	authorities, err := cert.ParseCertsPEM(contents[0])
	if err != nil {
		return nil, expires, errors.New("not a file of PEM certificates")
	}
	pool = x509.NewCertPool()
	for _, authority := range authorities {
		if pool.AddCert(authority); authority.NotAfter.After(expires) {
			expires = authority.NotAfter
		}
	}
	return pool, expires, nil
}

func open[T any](f *Files[T]) (*Files[T], error) {
	if _, err := f.reload(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Files[T]) reload() (changed bool, err error) {
	f.read = time.Now()
	contents := make([][]byte, len(f.paths))
	for i, path := range f.paths {
		if contents[i], err = textfile.Read(path, maxSize); err != nil {
			return false, fmt.Errorf("%s: %w", f.key, err)
		}
	}
	if slices.EqualFunc(contents, f.contents, bytes.Equal) {
		return false, nil
	}
	value, expires, err := f.parse(contents)
	if err != nil {
		return false, fmt.Errorf("%s: %s: %w", f.key, strings.Join(f.paths, " and "), err)
	}
	f.contents, f.value, f.expires = contents, value, expires
	return true, nil
}

// Get returns the newest value that could be read whole.
func (f *Files[T]) Get() T {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.read) < rereadAfter {
		return f.value
	}
	changed, err := f.reload()
	if changed {
		f.log.Info("Reloaded certificates", "key", f.key, "expires", f.expires)
	}
	if err != nil && f.fault == nil {
		f.log.Warn("Cannot reload certificates; the former ones stay in use", "error", err)
	}
	f.fault = err
	return f.value
}

// Health describes the files for postern status.
func (f *Files[T]) Health() health.Item {
	f.Get()
	f.mu.Lock()
	defer f.mu.Unlock()
	when := f.expires.Format(time.RFC3339)
	switch {
	case f.fault != nil:
		return health.Item{Name: f.key, Detail: f.fault.Error() + "; the former content stays in use"}
	case time.Now().After(f.expires):
		return health.Item{Name: f.key, Detail: "expired at " + when + "; replace " + f.paths[0]}
	}
	return health.Item{Name: f.key, Detail: "expires " + when, Healthy: true}
}
