package encryption

import (
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/keyring"
)

func TestAnOperatorsOwnEncryptionIsKeptOrRefused(t *testing.T) {
	const own = "--kube-apiserver-arg=encryption-provider-config=/etc/own.yaml"
	encrypted := keyring.Encrypted(keyring.NewKey("aescbc", time.Now()))
	for name, c := range map[string]struct {
		args    []string
		ring    keyring.Ring
		managed bool
		refusal string
	}{
		"by default":             {managed: true},
		"with events elsewhere":  {args: []string{"--kube-apiserver-arg=etcd-servers-overrides=/events#https://192.0.2.1:2379"}, ring: encrypted, managed: true},
		"with its own file":      {args: []string{own}},
		"with both":              {args: []string{own, "--secrets-encryption"}, refusal: "remove one of the two"},
		"in a cluster with keys": {args: []string{own}, ring: encrypted, refusal: "could not read them"},
		"with Secrets elsewhere": {args: []string{"--kube-apiserver-arg=etcd-servers-overrides=/secrets#https://192.0.2.1:2379"}, ring: encrypted, refusal: "another etcd"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := config.Parse(config.RoleServer, c.args...)
			if err != nil {
				t.Fatal(err)
			}
			dir := datadir.Dir(t.TempDir())
			live := bootstrap.NewLive(&bootstrap.Identity{Encryption: c.ring}, dir, nil, nil, slog.New(slog.DiscardHandler))
			err = (&apiServer{cluster: cluster{Config: cfg, Dir: dir, Identity: live}, configured: make(chan struct{})}).configure()
			if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
				t.Fatalf("got %v, want %q", err, c.refusal)
			}
			info, err := os.Stat(APIServerFlags(cfg, dir)[configFlag])
			if c.managed != (err == nil) || c.managed && info.Mode().Perm() != 0o600 {
				t.Fatalf("the API server's file is %v: %v", info, err)
			}
		})
	}
}
