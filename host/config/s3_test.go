package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnotherS3KeyOverridesTheSecret(t *testing.T) {
	for more, want := range map[string]string{
		"etcd-s3: true\netcd-s3-retention: 3": "",
		"etcd-s3: false":                      "etcd-s3-config-secret has no effect until etcd-s3 is true",
		"etcd-s3: true\netcd-s3-bucket: b":    "etcd-s3-config-secret is ignored: etcd-s3-bucket is set too",
		"etcd-s3: true\netcd-s3-folder: f":    "leaves no bucket",
	} {
		cfg, err := file("etcd-s3-config-secret: s3\n" + more).load(t)
		got := fmt.Sprint(err)
		if err == nil {
			got = strings.Join(cfg.Warnings, "\n")
		}
		if !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("with %q: got %q, want %q", more, got, want)
		}
	}
}
