//go:build linux

package purge

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/postern-project/postern/cmd/internal/lastrun"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

const serverFiles = `format server/token server/.agent-token.123 server/former-tokens/1 server/tls/server-ca.key server/tls-old-1/token
	server/db/etcd/member/snap/db server/db/etcd-old-1/member/snap/db agent/node-password logs/kubelet.log`

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fill writes files that hold their own names.
func fill(t *testing.T, dir, names string) {
	t.Helper()
	for name := range strings.FieldsSeq(names) {
		text := name
		if name == "format" {
			text = "1"
		}
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
}

// left returns the names that the files below dir were written with.
func left(t *testing.T, dir string) (names []string) {
	t.Helper()
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			text, _ := os.ReadFile(path)
			names = append(names, string(text))
		}
		return err
	}))
	return slices.Sorted(slices.Values(names))
}

func plan(dir string) (*Plan, error) {
	cfg, err := config.Parse(config.RoleClient, "--data-dir", dir)
	if err != nil {
		return nil, err
	}
	return New(cfg)
}

func TestWhatStaysAfterAPurge(t *testing.T) {
	const tokens = " server/token server/former-tokens/1 server/tls-old-1/token"
	for name, c := range map[string]struct{ files, flags, also string }{
		"nothing":                   {},
		"the operator's own files":  {files: "notes agent/images/app.tar server/manifests/app.yaml server/audit.yaml logs/audit.log agent/etc/kubelet.d/mine.conf"},
		"snapshots and their token": {files: "server/db/snapshots/on-demand-a-1", also: tokens},
		"the token for S3":          {flags: "--etcd-s3 --etcd-s3-bucket=b", also: tokens},
		"the token for a share":     {flags: "--etcd-snapshot-dir=/not/mounted", also: tokens},
	} {
		t.Run(name, func(t *testing.T) {
			parent := t.TempDir()
			dir := filepath.Join(parent, "data [*]")
			fill(t, dir, serverFiles+" "+c.files)
			started, err := config.Parse(config.RoleServer, append(strings.Fields(c.flags), "--data-dir", dir, "--node-name=a")...)
			must(t, err)
			lastrun.Record(started, datadir.Dir(dir))
			p, err := plan(dir)
			must(t, err)
			for file := range strings.FieldsSeq(c.files) {
				if !slices.ContainsFunc(p.Keep, func(kept string) bool { return strings.HasPrefix(filepath.Join(dir, file), kept) }) {
					t.Errorf("%s is not among %q", file, p.Keep)
				}
			}
			must(t, p.Run())
			want := slices.Sorted(strings.FieldsSeq(c.files + c.also))
			if got := left(t, parent); !slices.Equal(got, want) || exists(dir) != (len(want) > 0) || exists(datadir.Dir(dir).TokenFile()) {
				t.Errorf("left %q, want %q", got, want)
			}
		})
	}
}

func TestALinkIsFollowedOnlyToWhatPosternStored(t *testing.T) {
	dir, disk := t.TempDir(), t.TempDir()
	fill(t, dir, "format server/db/reset/scratch")
	fill(t, disk, "etcd/member/snap/db etcd/other keys/mine.key")
	must(t, os.Symlink(filepath.Join(disk, "etcd"), filepath.Join(dir, "server/db/etcd")))
	must(t, os.Symlink(filepath.Join(disk, "keys"), filepath.Join(dir, "server/tls")))
	must(t, os.Symlink(disk, filepath.Join(dir, "server/db/reset/out")))
	p, err := plan(dir)
	must(t, err)
	must(t, p.Run())
	if got := left(t, disk); !slices.Equal(got, []string{"etcd/other", "keys/mine.key"}) {
		t.Errorf("left %q", got)
	}
}

func TestOnlyADataDirectoryThatIsNotInUseIsPurged(t *testing.T) {
	dir := t.TempDir()
	fill(t, dir, "server/token")
	if _, err := plan(dir); err == nil || !strings.Contains(err.Error(), "not a Postern data directory") {
		t.Errorf("got %v", err)
	}
	fill(t, dir, "format")
	p, err := plan(dir)
	must(t, err)
	// It starts while the operator is being asked.
	lock, err := datadir.Open(dir)
	must(t, err)
	defer lock.Close()
	if err := p.Run(); err == nil || !strings.Contains(err.Error(), "still running") || !exists(lock.Dir.TokenFile()) {
		t.Errorf("got %v", err)
	}
}
