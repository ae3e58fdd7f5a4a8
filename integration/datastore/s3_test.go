//go:build linux

package datastore

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/integration/lab"
)

const (
	bucket    = "backups"
	accessKey = "lab-access-key"
	secretKey = "lab-secret-key"
)

func startS3(t *testing.T, h *lab.Host) (*lab.Process, *minio.Client) {
	identities := h.WriteFile(t, "s3.json", fmt.Sprintf(
		`{"identities":[{"name":"lab","credentials":[{"accessKey":%q,"secretKey":%q}],"actions":["Admin","Read","Write","List"]}]}`, accessKey, secretKey))
	process := h.Start(t, weed.Path(t), "server", "-s3", "-s3.config="+identities, "-dir="+h.Dir, "-ip="+h.IP.String(),
		"-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0")
	client, err := minio.New(h.Address(8333), &minio.Options{
		Creds: credentials.NewStaticV4(accessKey, secretKey, ""), Region: "us-east-1", Transport: &http.Transport{DialContext: h.DialContext},
	})
	must(t, err)
	lab.Eventually(t, "a bucket", func() error { return client.MakeBucket(t.Context(), bucket, minio.MakeBucketOptions{}) })
	return process, client
}

func TestServersShareABucket(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	storage := l.Host(t, "s3")
	s3, client := startS3(t, storage)
	// Older than any snapshot, and as like one as can be.
	foreign := []string{
		"etcd-snapshot-a-1000000000", "prod/deeper/etcd-snapshot-a-1000000000", "prod/etcd-snapshot-a-1000000000.bak",
		"prod/etcd-snapshot-gone-1000000000", "prod/notes.txt", "prod/on-demand-a-1000000000", "production/etcd-snapshot-a-1000000000",
	}
	for _, key := range foreign {
		lab.Eventually(t, "an object", func() error {
			_, err := client.PutObject(t.Context(), bucket, key, strings.NewReader("x"), 1, minio.PutObjectOptions{})
			return err
		})
	}
	args := with(bare, "--etcd-s3", "--etcd-s3-insecure", "--etcd-s3-endpoint="+storage.Address(8333), "--etcd-s3-bucket="+bucket, "--etcd-s3-folder=prod",
		"--etcd-s3-access-key="+accessKey, "--etcd-s3-secret-key="+secretKey,
		"--etcd-snapshot-retention=2", "--etcd-snapshot-compress", "--etcd-snapshot-schedule-cron=@every 3s")
	storage.Postern(t, with([]string{"server"}, with(args, "--etcd-snapshot-schedule-cron=every day")...)...).Fails(t, "etcd-snapshot-schedule-cron")
	servers := startCluster(t, l.Host, args, "a", "a-1", "b")
	first := servers[0]
	createMap(t, first, "before")
	byHand := filepath.Base(save(t, first, "--name=etcd-snapshot"))
	createMap(t, first, "later")

	t.Run("each server keeps its newest two", func(t *testing.T) {
		for _, s := range servers {
			log := s.Log().FromNow()
			lab.Eventually(t, "two snapshots of "+s.Host.Name, func() error {
				uploads := log.Lines("Saved a snapshot", "s3://")
				if len(uploads) < 3 {
					return fmt.Errorf("%d uploads", len(uploads))
				}
				var scheduled []snapshot.File
				for _, file := range postern[[]snapshot.File](t, s.Host, "etcd-snapshot", "ls") {
					if file.Name != byHand && file.Size > 1 && file.Name == fmt.Sprintf("etcd-snapshot-%s-%d.zip", s.Host.Name, file.Created.Unix()) {
						scheduled = append(scheduled, file)
					}
				}
				// In order of age, each on disk and in the bucket.
				if len(scheduled) != 4 || !strings.Contains(uploads[len(uploads)-2], scheduled[1].Location) || !strings.Contains(uploads[len(uploads)-1], scheduled[3].Location) {
					return fmt.Errorf("%+v", scheduled)
				}
				return nil
			})
		}
		for _, key := range append(foreign, "prod/"+byHand) {
			if _, err := client.StatObject(t.Context(), bucket, key, minio.StatObjectOptions{}); err != nil {
				t.Errorf("%s: %v", key, err)
			}
		}
	})
	t.Run("snapshots by hand are pruned and deleted when asked", func(t *testing.T) {
		b := servers[2]
		older, newer := save(t, b), save(t, b)
		for _, step := range []struct {
			args []string
			gone string
		}{{[]string{"prune", "--snapshot-retention=1"}, older}, {[]string{"delete", filepath.Base(newer)}, newer}} {
			deleted := postern[[]snapshot.File](t, b.Host, with([]string{"etcd-snapshot"}, step.args...)...)
			_, localErr := os.Stat(step.gone)
			_, remoteErr := client.StatObject(t.Context(), bucket, "prod/"+filepath.Base(step.gone), minio.StatObjectOptions{})
			if len(deleted) != 2 || localErr == nil || remoteErr == nil {
				t.Fatalf("%v deleted %+v", step.args, deleted)
			}
		}
		if table := b.Host.Postern(t, "etcd-snapshot", "ls").OK(t); !slices.Equal(strings.Fields(table)[:4], []string{"Name", "Location", "Size", "Created"}) {
			t.Fatal(table)
		}
		b.Host.Postern(t, "etcd-snapshot", "verify", byHand).OK(t)
		b.Host.Postern(t, "etcd-snapshot", "ls", "--s3-secret-key=wrong").Fails(t, "list s3://backups/prod/")
	})
	t.Run("a fresh host restores from the bucket by name", func(t *testing.T) {
		fresh := l.Host(t, "fresh")
		restore := with([]string{"server", "--cluster-reset", "--token=" + lab.Token}, args...)
		fresh.Postern(t, with(restore, restoreFrom("no-such-1"))...).Fails(t, "download s3://backups/prod/no-such-1", "unchanged")
		fresh.Postern(t, with(restore, restoreFrom(byHand))...).OK(t)
		bySecret := with(bare, "--etcd-s3", "--etcd-s3-config-secret=s3")
		rebuilt := fresh.StartServer(t, bySecret...)
		wantMaps(t, rebuilt, "before")

		t.Run("and then takes its S3 keys from a Secret", func(t *testing.T) {
			fresh.Postern(t, "etcd-snapshot", "save", "--name=early").Fails(t, "kube-system/s3", "not found", "is kept at file://")
			for _, folder := range []string{"one", "two"} {
				rebuilt.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Secret, metadata: {name: s3, namespace: kube-system}, stringData: {etcd-s3-endpoint: %q,
etcd-s3-insecure: "true", etcd-s3-bucket: %s, etcd-s3-folder: %s, etcd-s3-access-key: %s, etcd-s3-secret-key: %s}}`, storage.Address(8333), bucket, folder, accessKey, secretKey))
				name := folder + "/" + filepath.Base(save(t, rebuilt, "--name="+folder))
				_, err := client.StatObject(t.Context(), bucket, name, minio.StatObjectOptions{})
				must(t, err)
				if listed := fresh.Postern(t, "etcd-snapshot", "ls").OK(t); !strings.Contains(listed, "s3://backups/"+name) {
					t.Error(listed)
				}
			}
			rebuilt.Stop(t)
			fresh.Postern(t, with([]string{"server", "--cluster-reset", restoreFrom(byHand)}, bySecret...)...).Fails(t, "only a running server")
		})
	})
	t.Run("a failure of S3 keeps the local file", func(t *testing.T) {
		s3.Kill(t)
		first.WaitLog(t, "A scheduled snapshot failed", "upload s3://", "is kept at file://")
		lab.Eventually(t, "the failure to show", func() error { return wantText(first.Host.Postern(t, "status").Err(), "upload s3://") })
		first.Host.Postern(t, "etcd-snapshot", "save", "--name=kept").Fails(t, "upload s3://", "is kept at file://")
		kept, _ := filepath.Glob(filepath.Join(dirOf(first.Host).Snapshots(), "kept-*"))
		if len(kept) != 1 {
			t.Fatalf("kept %v", kept)
		}
		first.Host.Postern(t, "etcd-snapshot", "verify", kept[0]).OK(t)
		if strings.Contains(first.Log().String(), secretKey) {
			t.Fatal("the log holds the secret key")
		}
	})
}
