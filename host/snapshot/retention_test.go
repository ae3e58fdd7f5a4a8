package snapshot

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
)

func TestRetentionKeepsTheNewestOfOneSeries(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	// Each of these begins or ends like the first.
	all := []string{"snap-a", "snap-a-1", "snap-a-17000", "snap-ab", "x-snap-a", "snap-snap-a"}
	for range 500 {
		var files, own []File
		for _, second := range random.Perm(30)[:random.IntN(30)] {
			series, created := all[random.IntN(len(all))], time.Unix(999_999_990+int64(second), 0)
			file := File{Name: fileName(series, created) + []string{"", zipSuffix}[random.IntN(2)], Created: created}
			if files = append(files, file); series == all[0] {
				own = append(own, file)
			}
		}
		keep, fresh := random.IntN(5), ""
		if len(own) > 0 && random.IntN(2) == 0 {
			fresh = own[0].Name
		}
		gone := surplus(inSeries(files, all[0]), keep, fresh)
		kept := slices.DeleteFunc(slices.Clone(own), func(f File) bool { return slices.Contains(gone, f) })
		if want := min(keep, len(own)); len(kept)+len(gone) != len(own) || keep > 0 && len(kept) != want || keep == 0 && len(gone) > 0 {
			t.Fatalf("keeping %d of %v deletes %v", keep, own, gone)
		}
		for _, g := range gone {
			if g.Name == fresh || slices.ContainsFunc(kept, func(k File) bool { return k.Name != fresh && k.Created.Before(g.Created) }) {
				t.Fatalf("deletes %v but keeps %v, with %q fresh", g, kept, fresh)
			}
		}
	}
}

func TestPruningNeverTradesAWholeSnapshotForADamagedOne(t *testing.T) {
	const whole, damaged, unchecked = 0, 1, 2
	random := rand.New(rand.NewPCG(7, 8))
	for range 2000 {
		var series []File
		states := map[string]int{}
		for second := range int64(random.IntN(9)) {
			file := File{Name: fileName("snap-a", time.Unix(second, 0)), Created: time.Unix(second, 0)}
			series, states[file.Name] = append(series, file), random.IntN(3)
		}
		keep := 1 + random.IntN(4)
		gone, err := expendable(series, keep, "", func(name string) (bool, error) {
			return states[name] == whole, map[int]error{unchecked: errUnchecked}[states[name]]
		})
		for i, file := range series {
			newer := series[i+1:]
			newerWhole := slices.DeleteFunc(slices.Clone(newer), func(f File) bool { return states[f.Name] != whole })
			if want := len(newerWhole) >= keep || states[file.Name] == damaged && len(newer) >= keep; err != nil || slices.Contains(gone, file) != want {
				t.Fatalf("keeping %d of %v deletes %v: %v", keep, states, gone, err)
			}
		}
	}
}

func FuzzParseName(f *testing.F) {
	for _, name := range []string{"on-demand-a-1700000000.zip", "a-b-01", "../a-b-1", ".a-b-1", "notes.txt"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		series, created, ok := parseName(name)
		if ok && (fileName(series, created) != strings.TrimSuffix(name, zipSuffix) || strings.Contains(name, "/")) {
			t.Fatalf("%q parsed as %q at %v", name, series, created)
		}
	})
}

func TestCommandSettingsLieOverTheServers(t *testing.T) {
	settings := func(args ...string) Settings {
		cfg, err := config.Parse(config.RoleServer, args...)
		if err != nil {
			t.Fatal(err)
		}
		return SettingsOf(cfg)
	}
	server := settings("--node-name=a", "--etcd-snapshot-dir=/server", "--etcd-snapshot-compress", "--etcd-snapshot-retention=2")
	command := settings("--node-name=b", "--etcd-snapshot-dir=/file", "--etcd-snapshot-compress=false", "--etcd-s3-folder=file")
	command.Given["etcd-snapshot-dir"], command.Given["etcd-s3-folder"] = false, false
	got := command.Over(server).ByHand()
	if got.series() != "on-demand-a" || got.EtcdSnapshotDir != "/server" || got.EtcdSnapshotCompress || got.EtcdS3Folder != "file" || got.s3Retention() != 2 {
		t.Fatalf("%+v", got)
	}
}
