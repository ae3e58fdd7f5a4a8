package snapshot

import (
	"context"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

// oneSecret is an API that has nothing else.
type oneSecret struct {
	typedcorev1.CoreV1Interface
	secret secretClient
}

type secretClient struct {
	typedcorev1.SecretInterface
	pairs string
}

func (o oneSecret) Secrets(string) typedcorev1.SecretInterface { return o.secret }

func (c secretClient) Get(context.Context, string, metav1.GetOptions) (*corev1.Secret, error) {
	secret := &corev1.Secret{Data: map[string][]byte{}}
	for pair := range strings.FieldsSeq(c.pairs) {
		key, value, _ := strings.Cut(pair, "=")
		secret.Data[key] = []byte(value + "\n") // as echo leaves it
	}
	return secret, nil
}

func TestTheSecretGivesTheS3Keys(t *testing.T) {
	resolve := func(pairs string, flags ...string) (Settings, error) {
		dir := t.TempDir()
		cfg, err := config.Parse(config.RoleServer, append(flags, "--data-dir", dir, "--node-name=a", "--etcd-s3", "--etcd-s3-config-secret=s3")...)
		if err != nil {
			t.Fatal(err)
		}
		saver := &Saver{dir: datadir.Dir(dir), api: oneSecret{secret: secretClient{pairs: pairs}}}
		return saver.readSecret(t.Context(), SettingsOf(cfg)).withSecret()
	}
	const good = "etcd-s3-bucket=b etcd-s3-secret-key=k etcd-s3-timeout=1m etcd-s3-insecure=true etcd-s3-retention=9 etcd-s3-proxy= etcd-s3-endpoint-ca= note=x"
	s, err := resolve(good)
	if err != nil || s.EtcdS3Bucket != "b" || s.EtcdS3SecretKey != "k" || s.EtcdS3Timeout != time.Minute || !s.EtcdS3Insecure || s.s3Retention() != 9 || s.EtcdS3Endpoint != "s3.amazonaws.com" {
		t.Errorf("got %+v, %v", s, err)
	}
	if s, err = resolve(good, "--etcd-s3-retention=2"); err != nil || s.EtcdS3Bucket != "b" || s.s3Retention() != 2 {
		t.Errorf("with a retention of its own: %+v, %v", s, err)
	}
	if s, err = resolve(good, "--etcd-s3-bucket=own"); err != nil || s.EtcdS3Bucket != "own" || s.EtcdS3SecretKey == "k" {
		t.Errorf("with a bucket of its own: %+v, %v", s, err)
	}
	for pairs, want := range map[string]string{
		"etcd-s3-folder=f":                                 "no etcd-s3-bucket",
		"etcd-s3-buckett=b":                                "did you mean etcd-s3-bucket?",
		"etcd-s3-bucket=b etcd-s3-timeout=soon":            "etcd-s3-timeout",
		"etcd-s3-bucket=b etcd-s3-proxy=u:PLANTED@%":       "etcd-s3-proxy",
		"etcd-s3-bucket=b etcd-s3-endpoint-ca=/etc/ca.pem": "no PEM certificate",
	} {
		if _, err := resolve(pairs); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "kube-system/s3") || strings.Contains(err.Error(), "PLANTED") {
			t.Errorf("%s: got %v, want %q", pairs, err, want)
		}
	}
}
