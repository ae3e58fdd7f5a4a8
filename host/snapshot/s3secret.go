package snapshot

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/host/config"
)

const (
	s3Prefix      = "etcd-s3-"
	secretKey     = "etcd-s3-config-secret"
	retentionKey  = "etcd-s3-retention"
	caKey         = "etcd-s3-endpoint-ca"
	caNameKey     = "etcd-s3-endpoint-ca-name"
	secretTimeout = 10 * time.Second
)

// An S3Secret is what a server found in the Secret that etcd-s3-config-secret names.
type S3Secret struct {
	Name string
	// Fault says why there are no Keys.
	Fault        string
	Keys         config.Snapshots
	HasRetention bool
}

// usesSecret is false if another S3 key is set too, as in k3s.
func (s Settings) usesSecret() bool {
	return s.EtcdS3 && s.EtcdS3ConfigSecret != "" && !slices.ContainsFunc(slices.Collect(maps.Keys(s.Given)), config.OverridesS3Secret)
}

// withSecret returns the settings with the Secret's keys in the place of their own.
func (s Settings) withSecret() (Settings, error) {
	switch {
	case !s.usesSecret():
		return s, nil
	case s.Secret == nil || s.Secret.Name != s.EtcdS3ConfigSecret:
		return s, fmt.Errorf("only a running server that has %s: %s can read that Secret; give etcd-s3-bucket and the other S3 keys instead, or the path of a file", secretKey, s.EtcdS3ConfigSecret)
	case s.Secret.Fault != "":
		return s, errors.New(s.Secret.Fault)
	}
	into := reflect.ValueOf(&s.Snapshots).Elem()
	for field, value := range reflect.ValueOf(s.Secret.Keys).Fields() {
		if config.OverridesS3Secret(field.Tag.Get("key")) {
			into.FieldByIndex(field.Index).Set(value)
		}
	}
	if _, given := s.Given[retentionKey]; s.Secret.HasRetention && !given {
		s.Given = maps.Clone(s.Given)
		s.Given[retentionKey], s.EtcdS3Retention = false, s.Secret.Keys.EtcdS3Retention
	}
	return s, nil
}

// readSecret returns the settings with what their Secret holds now.
func (s *Saver) readSecret(ctx context.Context, settings Settings) Settings {
	name := settings.EtcdS3ConfigSecret
	if name == "" || s.api == nil {
		return settings
	}
	ctx, cancel := context.WithTimeout(ctx, secretTimeout)
	defer cancel()
	secret, err := fetchSecret(ctx, s.api, name, string(s.dir))
	if secret.Name = name; err != nil {
		secret.Fault = fmt.Sprintf("%s kube-system/%s: %v", secretKey, name, err)
	}
	settings.Secret = &secret
	return settings
}

func fetchSecret(ctx context.Context, api typedcorev1.CoreV1Interface, name, dataDir string) (none S3Secret, _ error) {
	secret, err := api.Secrets(metav1.NamespaceSystem).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return none, err
	}
	// As flags, the values get the checks and the defaults of a configuration.
	args, authorities := []string{"--data-dir=" + dataDir, "--node-name=any"}, ""
	for key, raw := range secret.Data {
		// k3s's example lists every key, most of them empty.
		switch value := strings.TrimSpace(string(raw)); {
		case value == "" || !strings.HasPrefix(key, s3Prefix):
		case key == caKey:
			authorities += value + "\n"
		case key == caNameKey:
			bundle, err := api.ConfigMaps(metav1.NamespaceSystem).Get(ctx, value, metav1.GetOptions{})
			if err != nil {
				return none, fmt.Errorf("%s: %w", key, err)
			}
			authorities += "\n" // so that an empty one is refused
			for _, text := range bundle.Data {
				authorities += text + "\n"
			}
			for _, text := range bundle.BinaryData {
				authorities += string(text) + "\n"
			}
		case config.NearestKey(key) != key:
			return none, fmt.Errorf("unknown key %s; did you mean %s?", key, config.NearestKey(key))
		default:
			args = append(args, "--"+key+"="+value)
		}
	}
	cfg, err := config.Parse(config.RoleServer, args...)
	if err != nil {
		return none, err
	}
	if cfg.EtcdS3Bucket == "" {
		return none, errors.New("it has no etcd-s3-bucket")
	}
	// The key could also name a file, which whoever writes a Secret must not have this server read.
	if cfg.EtcdS3EndpointCA = authorities; authorities != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(authorities)) {
		return none, fmt.Errorf("%s or %s holds no PEM certificate", caKey, caNameKey)
	}
	return S3Secret{Keys: cfg.Snapshots, HasRetention: cfg.IsSet(retentionKey)}, nil
}
