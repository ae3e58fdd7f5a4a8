package encryption

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/internal/retry"
)

const (
	configFlag = "encryption-provider-config"
	reloadFlag = "encryption-provider-config-automatic-reload"
)

func configFile(dir datadir.Dir) string { return dir.Path("server", "encryption-config.yaml") }

// APIServerFlags are given even while nothing is encrypted, so that turning it on takes no restart.
func APIServerFlags(cfg *config.Config, dir datadir.Dir) map[string]string {
	if conflict(cfg) != nil {
		return nil
	}
	return map[string]string{configFlag: configFile(dir), reloadFlag: "true"}
}

// conflict says why this server leaves the encryption of Secrets to its operator, or is nil.
func conflict(cfg *config.Config) error {
	given := cmdline.Parse(cfg.KubeAPIServerArg)
	for _, flag := range []string{configFlag, reloadFlag} {
		if given.Has(flag) {
			return fmt.Errorf("its kube-apiserver-arg sets %s, so Postern cannot manage the keys for Secrets", flag)
		}
	}
	for _, override := range given.List("etcd-servers-overrides") {
		if strings.HasPrefix(override, "/secrets#") {
			return errors.New("its kube-apiserver-arg etcd-servers-overrides keeps Secrets in another etcd, so Postern cannot manage their keys")
		}
	}
	return nil
}

// apiServer keeps this server's API server in step with the cluster's keys.
type apiServer struct {
	cluster
	// configured is closed once the file is there. From then on, only Apply touches it and loaded.
	configured chan struct{}
	// loaded, unless nil, covers whichever file the API server has read or may yet read.
	loaded *keyring.Ring
}

func (a *apiServer) configure() error {
	defer close(a.configured)
	ring := a.Identity.Current().Encryption
	switch err := conflict(a.Config); {
	case err == nil:
	case len(ring.Keys) > 0:
		return fmt.Errorf("this cluster encrypts its Secrets, and this server could not read them: %w; remove that argument", err)
	case a.Config.SecretsEncryption:
		return fmt.Errorf("this server has secrets-encryption, but %w; remove one of the two", err)
	default:
		return nil
	}
	a.loaded = &ring
	return a.write(ring.Config())
}

// write leaves a file that is already right alone, so that a full disk does not stop a start.
func (a *apiServer) write(text []byte) error {
	if have, err := os.ReadFile(configFile(a.Dir)); err == nil && bytes.Equal(have, text) {
		return nil
	}
	return atomicfile.Write(configFile(a.Dir), text, 0o600)
}

// Apply returns once the API server reads and writes Secrets as the cluster's keys ask.
func (a *apiServer) Apply(ctx context.Context, _ *bootstrap.Identity) error {
	select {
	case <-a.configured:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := conflict(a.Config); err != nil {
		// Not an error of Apply, which would be repeated and logged for as long as the server runs.
		a.Servers.Report(topic, 0, err)
		<-ctx.Done()
		return ctx.Err()
	}
	// The argument may be older than what configure wrote.
	ring := a.Identity.Current().Encryption
	if a.loaded != nil && !a.loaded.Covers(ring) {
		a.loaded = nil
	}
	text := ring.Config()
	if err := a.write(text); err != nil {
		return err
	}
	if a.loaded == nil {
		if err := a.awaitLoad(ctx, text); err != nil {
			return err
		}
	}
	a.loaded = &ring
	return nil
}

// awaitLoad waits for the API server, which looks at the file once a minute and shows its hash in a metric.
func (a *apiServer) awaitLoad(ctx context.Context, text []byte) error {
	hash := fmt.Appendf(nil, `hash="sha256:%x"`, sha256.Sum256(text))
	policy := retry.Policy{Pause: 2 * time.Second, Log: a.Log, Warning: "The API server has not loaded the keys for Secrets", Quiet: 90 * time.Second}
	return retry.Do(ctx, policy, func() error {
		ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		page, err := a.API.CoreV1().RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
		if err == nil && !bytes.Contains(page, hash) {
			err = fmt.Errorf("apiserver_encryption_config_controller_last_config_info does not show the hash of %s", configFile(a.Dir))
		}
		return err
	})
}
