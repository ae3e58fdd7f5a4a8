//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	databaseSize = 1e9
	objectSize   = 7 << 10
	metricsAt    = "127.0.0.1:9654"
)

// compareSnapshots times postern's commands beside the library calls that etcdctl and etcdutl make.
func compareSnapshots(t lab.T, o options) []table {
	if !o.only.MatchString("snapshots") {
		return nil
	}
	h := lab.New(t).Host(t, "server")
	server := h.StartServer(t, "--debug=false", "--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--metrics-address="+metricsAt)
	server.WaitReady(t)
	fillDatabase(t, h)

	manager, theirs, ours := etcdutl.NewV3(zap.NewNop()), filepath.Join(h.Dir, "theirs"), filepath.Join(h.Dir, "ours")
	var save, etcdSave, heap, restore, etcdRestore, etcdStart []float64
	for range o.runs {
		must(t, os.RemoveAll(ours))
		must(t, os.RemoveAll(theirs))
		etcdSave = append(etcdSave, seconds(func() {
			_, err := manager.Save(t.Context(), h.EtcdConfig(t), theirs)
			must(t, err)
		}))
		saving, grown := watchHeap(t, h, "etcd-snapshot", "save", "--dir="+ours)
		save, heap = append(save, saving), append(heap, grown)
	}
	server.Stop(t)
	saved, _ := filepath.Glob(filepath.Join(ours, "*"))
	for range o.runs {
		ec := embed.NewConfig()
		ec.Dir, ec.ZapLoggerBuilder = filepath.Join(h.Dir, "restored"), embed.NewZapLoggerBuilder(zap.NewNop())
		ec.TickMs, ec.ElectionMs = 10, 100 // so that its start is not mostly an election time-out
		etcdRestore = append(etcdRestore, seconds(func() {
			must(t, manager.Restore(etcdutl.RestoreConfig{
				SnapshotPath: saved[0], OutputDataDir: ec.Dir, Name: ec.Name, PeerURLs: []string{embed.DefaultInitialAdvertisePeerURLs},
				InitialCluster: ec.InitialCluster, RevisionBump: 1e9, MarkCompacted: true,
			}))
		}))
		etcdStart = append(etcdStart, seconds(func() { startAndStop(t, ec) }))
		must(t, os.RemoveAll(ec.Dir))
		restore = append(restore, seconds(func() {
			h.Run(t, append(slices.Clone(server.Args), "--cluster-reset", "--cluster-reset-restore-path="+saved[0])...).OK(t)
		}))
		h.Run(t, "sh", "-c", `rm -r "$0"/server/db/etcd-old-*`, h.DataDir).OK(t)
	}

	median := func(values []float64) float64 { return quantile(values, 0.5) }
	cell := func(value float64) string { return fmt.Sprintf("%.2f", value) }
	result := table{name: "snapshots", complete: true}
	start := median(etcdStart)
	saveRatio, restoreRatio := median(save)/median(etcdSave), (median(restore)-start)/median(etcdRestore)
	result.rows = [][]string{
		{"1 GB database", "Postern", "etcd's own", "Ratio", "Target"},
		{"Save, s", cell(median(save)), cell(median(etcdSave)), cell(saveRatio), result.judge("save", "at most 1.2", saveRatio <= 1.2)},
		{"Restore, then start and stop etcd, s", cell(median(restore)), cell(median(etcdRestore) + start), cell(median(restore) / (median(etcdRestore) + start)), ""},
		{"The same, less etcd's own start and stop, s", cell(median(restore) - start), cell(median(etcdRestore)), cell(restoreRatio), result.judge("restore", "at most 1.2", restoreRatio <= 1.2)},
		{"Most heap that a save added, MiB", cell(slices.Max(heap)), "", "", result.judge("heap", "at most 100", slices.Max(heap) <= 100)},
	}
	return []table{result}
}

// seconds times work, which is not charged for what was left to write before it.
func seconds(work func()) float64 {
	syscall.Sync()
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

func fillDatabase(t lab.T, h *lab.Host) {
	client, value := h.Etcd(t), make([]byte, objectSize)
	for batch := 0; ; batch++ {
		puts := make([]clientv3.Op, 128)
		for i := range puts {
			_, _ = rand.Read(value)
			puts[i] = clientv3.OpPut(fmt.Sprintf("/bench/%d/%d", batch, i), string(value))
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		must(t, err)
		status, err := client.Status(t.Context(), client.Endpoints()[0])
		if must(t, err); status.DbSize >= databaseSize {
			return
		}
	}
}

// watchHeap runs a command, and returns its time and by how many MiB the server's heap grew at most.
func watchHeap(t lab.T, h *lab.Host, args ...string) (took, grown float64) {
	sample := func() float64 {
		page, err := h.Get("http://" + metricsAt + "/metrics")
		must(t, err)
		bytes, err := traffic.Sample(page, "go_memstats_heap_alloc_bytes")
		must(t, err)
		return bytes / (1 << 20)
	}
	// The lowest point so far is the base, so that a collection of older garbage cannot hide growth.
	low := sample()
	syscall.Sync()
	began, ended := time.Now(), make(chan int, 1)
	command := h.Start(t, slices.Concat([]string{lab.Postern.Path(t)}, args, []string{"--data-dir=" + h.DataDir})...)
	go func() { ended <- command.Wait(t) }()
	for {
		select {
		case code := <-ended:
			if code != 0 {
				t.Fatalf("%s", command.Log())
			}
			return time.Since(began).Seconds(), grown
		case <-time.After(100 * time.Millisecond):
			now := sample()
			low, grown = min(low, now), max(grown, now-low)
		}
	}
}

func startAndStop(t lab.T, ec *embed.Config) {
	ec.ListenPeerUrls, ec.ListenClientUrls = nil, nil
	etcd, err := embed.StartEtcd(ec)
	must(t, err)
	<-etcd.Server.ReadyNotify()
	etcd.Close()
}
