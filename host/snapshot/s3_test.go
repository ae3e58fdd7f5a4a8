//go:build linux

package snapshot

import (
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/cenkalti/backoff/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/datastore/storetest"
)

// mockS3 has an empty bucket in eu-north-1, and refuses the given number of uploads.
type mockS3 struct {
	mu       sync.Mutex
	refusals int
	uploads  []string // the credential of each that it took
}

func (m *mockS3) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case r.URL.Query().Has("location"):
		fmt.Fprint(w, "<LocationConstraint>eu-north-1</LocationConstraint>")
	case r.Method != http.MethodPut:
		fmt.Fprint(w, "<ListBucketResult></ListBucketResult>")
	case m.refusals > 0:
		m.refusals--
		w.WriteHeader(http.StatusForbidden)
	default:
		m.uploads = append(m.uploads, r.Header.Get("Authorization"))
	}
}

func TestUploading(t *testing.T) {
	// Instance roles are tried in the lab alone, where the metadata address is a mock's.
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	for _, name := range []string{"ACCESS_KEY_ID", "ACCESS_KEY", "SECRET_ACCESS_KEY", "SECRET_KEY", "SESSION_TOKEN", "PROFILE", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"} {
		t.Setenv("AWS_"+name, "")
	}
	t.Setenv("HOME", t.TempDir())
	server := storetest.Started(t, "one")
	mock := &mockS3{}
	s3 := httptest.NewTLSServer(mock)
	defer s3.Close()
	certificate := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s3.Certificate().Raw}))
	encoded := base64.StdEncoding.EncodeToString([]byte(certificate))
	setUp := func(t *testing.T, refusals int, args ...string) *Saver {
		mock.refusals, mock.uploads = refusals, nil
		cfg := server.Config(t, append([]string{"--etcd-snapshot-dir=" + t.TempDir(), "--etcd-s3", "--etcd-s3-bucket=bucket",
			"--etcd-s3-endpoint=" + s3.Listener.Addr().String(), "--etcd-s3-endpoint-ca=" + encoded}, args...)...)
		saver, err := NewSaver(cfg, server.Dir, server.Store, prometheus.NewRegistry(), server.Log)
		must(t, err)
		return saver
	}
	save := func(saver *Saver) error { return saver.Save(t.Context(), saver.settings, func(Event) {}) }
	localFiles := func(saver *Saver) int {
		files, _ := directory(saver.settings.EtcdSnapshotDir).list(t.Context())
		return len(files)
	}
	write := func(path, text string) string {
		must(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600))
		return path
	}

	t.Run("the CA is a file or base64", func(t *testing.T) {
		file := write(filepath.Join(t.TempDir(), "my ca.crt"), "\ufeff"+strings.ReplaceAll(certificate, "\n", "\r\n"))
		other := server.Access().CAFile
		for _, ca := range []string{file, encoded, other + " " + encoded, encoded[:76] + " " + encoded[76:]} {
			must(t, save(setUp(t, 0, "--etcd-s3-endpoint-ca="+ca)))
		}
		storetest.Refused(t, save(setUp(t, 0, "--etcd-s3-endpoint-ca="+other)), "x509")
		must(t, save(setUp(t, 0, "--etcd-s3-endpoint-ca=", "--etcd-s3-skip-ssl-verify")))
		_, err := parseCAs(encoded[:len(encoded)/2])
		if storetest.Refused(t, err, "neither the base64"); len(err.Error()) > 400 {
			t.Fatalf("the error repeats the value: %v", err)
		}
	})
	t.Run("a failure by hand keeps the file, and shows until an upload works", func(t *testing.T) {
		saver := setUp(t, 1)
		storetest.Refused(t, save(saver), "Access Denied", "no S3 credentials were found", "is kept at file://")
		localOnly := saver.settings
		localOnly.EtcdS3 = false
		must(t, saver.Save(t.Context(), localOnly, func(Event) {}))
		if report := saver.Report(t.Context()); localFiles(saver) != 2 || len(report) != 2 || report[1].Healthy || !strings.Contains(report[1].Detail, "upload s3://") {
			t.Fatalf("%d files, and the report %v", localFiles(saver), report)
		}
		must(t, save(saver))
		if report := saver.Report(t.Context()); len(report) != 1 || !report[0].Healthy {
			t.Fatal(report)
		}
	})
	t.Run("a scheduled upload is tried again, with the same file", func(t *testing.T) {
		saver := setUp(t, 3, "--etcd-snapshot-schedule-cron=@every 1h")
		saver.saveScheduled(t.Context(), &backoff.ZeroBackOff{})
		if report := saver.Report(t.Context()); len(mock.uploads) != 1 || localFiles(saver) != 1 || !report[0].Healthy {
			t.Fatalf("%d uploads, %d files, and the report %v", len(mock.uploads), localFiles(saver), report)
		}
	})
	t.Run("credentials and region", func(t *testing.T) {
		signedWith := func(key, region string, args ...string) {
			t.Helper()
			must(t, save(setUp(t, 0, args...)))
			if got := mock.uploads[0]; !strings.Contains(got, "Credential="+key+"/") || !strings.Contains(got, "/"+region+"/s3/") {
				t.Fatalf("signed with %s, want %s in %s", got, key, region)
			}
		}
		file := write(filepath.Join(os.Getenv("HOME"), ".aws", "credentials"), "[default]\naws_secret_access_key hunter2\n")
		err := save(setUp(t, 0))
		if storetest.Refused(t, err, "AWS credentials file"); strings.Contains(err.Error(), "hunter2") {
			t.Fatalf("the error holds the key: %v", err)
		}
		write(file, "\ufeff[default]\r\naws_access_key_id = file\r\naws_secret_access_key = s\r\n[shop]\r\naws_access_key_id=profile\r\naws_secret_access_key=s")
		signedWith("file", "eu-north-1")
		t.Setenv("AWS_PROFILE", "typo")
		storetest.Refused(t, save(setUp(t, 0)), "AWS credentials file", "typo")
		t.Setenv("AWS_PROFILE", "shop")
		signedWith("profile", "eu-north-1")
		t.Setenv("AWS_ACCESS_KEY_ID", "variable")
		t.Setenv("AWS_SECRET_ACCESS_KEY", "s")
		signedWith("variable", "eu-north-1")
		signedWith("key", "ap-south-1", "--etcd-s3-access-key=key", "--etcd-s3-secret-key=s", "--etcd-s3-region=ap-south-1")
	})
}

func FuzzParseCAs(f *testing.F) {
	f.Add("LS0tLS1CRUdJTg== ca.crt")
	f.Add(" ")
	f.Fuzz(func(t *testing.T, value string) {
		if strings.Contains(value, "/") {
			t.Skip("it would name a file of this machine")
		}
		if pool, err := parseCAs(value); (pool == nil) == (err == nil) || err != nil && len(err.Error()) > 2000 {
			t.Fatalf("%v, %v", pool, err)
		}
	})
}
